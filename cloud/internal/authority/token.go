package authority

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// A join token's Secret. It holds a hash, so reading it does not let anyone join.
const (
	tokenPrefix = "metarelay-token-"
	tokenType   = corev1.SecretType("metarelay.io/join-token")
	keyHash     = "sha256"
	keyExpires  = "expires"
	keyNode     = "node"
)

// Denial says why a node is not admitted. Any other error means "not now".
type Denial string

func (d Denial) Error() string { return string(d) }

const errUnknownToken = Denial("the join token is not known to this cluster")

// CreateToken makes a join token. With a node name, it admits that node alone.
func (a *Authority) CreateToken(ctx context.Context, node string, ttl time.Duration) (protocol.JoinToken, error) {
	token := protocol.JoinToken{CA: protocol.Pin(a.cert), ID: randomHex(6), Secret: randomHex(16)}
	_, err := a.secrets.Create(cluster.Quiet(ctx), &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: tokenPrefix + token.ID},
		Type:       tokenType,
		Data: map[string][]byte{
			keyHash:    secretHash(token),
			keyExpires: []byte(time.Now().Add(ttl).UTC().Format(time.RFC3339Nano)),
			keyNode:    []byte(node),
		},
	}, metav1.CreateOptions{})
	return token, err
}

func (a *Authority) checkToken(ctx context.Context, text, node string) error {
	token, err := protocol.ParseJoinToken(text)
	if err != nil {
		return Denial(err.Error())
	}
	secret, err := a.secrets.Get(cluster.Quiet(ctx), tokenPrefix+token.ID, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return errUnknownToken
	}
	if err != nil {
		return err
	}
	if secret.Type != tokenType || subtle.ConstantTimeCompare(secret.Data[keyHash], secretHash(token)) != 1 {
		return errUnknownToken
	}
	if expires, err := time.Parse(time.RFC3339, string(secret.Data[keyExpires])); err != nil || time.Now().After(expires) {
		return Denial("the join token expired at " + expires.Format(time.RFC3339))
	}
	if bound := string(secret.Data[keyNode]); bound != "" && bound != node {
		return Denial(fmt.Sprintf("the join token is for node %q, not %q", bound, node))
	}
	return nil
}

func secretHash(token protocol.JoinToken) []byte {
	sum := sha256.Sum256([]byte(token.Secret))
	return hex.AppendEncode(nil, sum[:])
}

func randomHex(bytes int) string {
	random := make([]byte, bytes)
	rand.Read(random)
	return hex.EncodeToString(random)
}
