package authority

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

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

const errUnknownToken = Denial("the join token is not known to this cluster: it is mistyped, was deleted, or has expired")

// CreateToken makes a join token. With a node name, it admits that node alone.
func (a *Authority) CreateToken(ctx context.Context, node string, ttl time.Duration) (protocol.JoinToken, error) {
	token := protocol.JoinToken{CA: a.Pin(), ID: randomHex(6), Secret: randomHex(16)}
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

// Token is what is stored about a join token.
type Token struct {
	ID, Node string
	Expires  time.Time
	version  uint64
}

func tokenOf(secret *corev1.Secret) Token {
	expires, _ := time.Parse(time.RFC3339, string(secret.Data[keyExpires])) // an unreadable time has passed
	return Token{strings.TrimPrefix(secret.Name, tokenPrefix), string(secret.Data[keyNode]), expires, versionOf(secret)}
}

// Tokens lists the join tokens, the soonest to expire first.
func (a *Authority) Tokens(ctx context.Context) ([]Token, error) {
	secrets, err := a.list(ctx, tokenType)
	tokens := make([]Token, len(secrets))
	for i := range secrets {
		tokens[i] = tokenOf(secrets[i])
	}
	slices.SortFunc(tokens, func(a, b Token) int { return a.Expires.Compare(b.Expires) })
	return tokens, err
}

// DeleteToken deletes a token, given whole or by its ID.
func (a *Authority) DeleteToken(ctx context.Context, text string) error {
	id := strings.TrimSpace(text)
	if token, err := protocol.ParseJoinToken(text); err == nil {
		id = token.ID
	}
	if _, err := hex.DecodeString(id); err != nil || len(id) != 12 {
		return errors.New("expected a whole join token, or an ID that `token list` shows")
	}
	err := a.secrets.Delete(cluster.Quiet(ctx), tokenPrefix+id, metav1.DeleteOptions{})
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("there is no join token with the ID %s", id)
	}
	return err
}

// DeleteTokens deletes the tokens that a condition picks.
func (a *Authority) DeleteTokens(ctx context.Context, picks func(Token) bool) error {
	tokens, err := a.Tokens(ctx)
	for _, token := range tokens {
		if !picks(token) {
			continue
		}
		if failed := a.secrets.Delete(cluster.Quiet(ctx), tokenPrefix+token.ID, metav1.DeleteOptions{}); !apierrors.IsNotFound(failed) {
			err = errors.Join(err, failed)
		}
	}
	return err
}

// An expired token stays for a moment, so that a node which has just missed it is told when it expired.
const cleanEvery, cleanAfter = 5 * time.Second, 30 * time.Second

// CleanTokens deletes expired tokens until ctx ends. It reads only the cache.
func (a *Authority) CleanTokens(ctx context.Context) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if !a.cache.HasSynced() {
			return
		}
		if err := a.DeleteTokens(ctx, func(t Token) bool { return time.Since(t.Expires) > cleanAfter }); err != nil {
			klog.V(1).InfoS("Cannot delete the expired join tokens yet", "cause", err.Error())
		}
	}, cleanEvery)
	return nil
}

// checkToken asks the apiserver itself: a token may be used the moment it is made, and not after it is deleted.
func (a *Authority) checkToken(ctx context.Context, text string) (Token, error) {
	token, err := protocol.ParseJoinToken(text)
	if err != nil {
		return Token{}, Denial(err.Error())
	}
	secret, err := a.current(ctx, tokenPrefix+token.ID)
	if err != nil {
		return Token{}, err
	}
	return judgeToken(token, secret)
}

func judgeToken(token protocol.JoinToken, secret *corev1.Secret) (Token, error) {
	if secret == nil || secret.Type != tokenType || subtle.ConstantTimeCompare(secret.Data[keyHash], secretHash(token)) != 1 {
		return Token{}, errUnknownToken
	}
	stored := tokenOf(secret)
	if time.Now().After(stored.Expires) {
		return stored, Denial("the join token expired at " + stored.Expires.Format(time.RFC3339))
	}
	return stored, nil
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
