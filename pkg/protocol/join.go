package protocol

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// JoinToken lets a node recognise the cloud, and the cloud admit the node.
type JoinToken struct {
	// CA is the Pin of the cloud's CA.
	CA string
	// ID names the token in the cluster and is no secret.
	ID     string
	Secret string
}

var joinTokenPattern = regexp.MustCompile(`^([0-9a-f]{64})\.([0-9a-f]{12})\.([0-9a-f]{32})$`)

// ParseJoinToken reads a token, ignoring white space and a byte order mark around it.
func ParseJoinToken(text string) (JoinToken, error) {
	m := joinTokenPattern.FindStringSubmatch(strings.TrimSpace(strings.TrimPrefix(text, "\ufeff")))
	if m == nil {
		return JoinToken{}, errors.New("the join token is malformed: pass the whole line that `metarelay-cloud token create` prints")
	}
	return JoinToken{CA: m[1], ID: m[2], Secret: m[3]}, nil
}

// Text is the token as users paste it.
func (t JoinToken) Text() string { return t.CA + "." + t.ID + "." + t.Secret }

// Pin identifies a certificate's public key.
func Pin(cert *x509.Certificate) string {
	sum := sha256.Sum256(cert.RawSubjectPublicKeyInfo)
	return hex.EncodeToString(sum[:])
}

// NodeNameIn returns the name in the certificate of a kubelet or an edgecore.
func NodeNameIn(cert *x509.Certificate) (string, error) {
	name, isNode := strings.CutPrefix(cert.Subject.CommonName, "system:node:")
	if !isNode || !slices.Contains(cert.Subject.Organization, "system:nodes") {
		return "", fmt.Errorf("the certificate is for %.300q, and names no node as O=system:nodes, CN=system:node:NAME would", cert.Subject.String())
	}
	if CheckNodeName(name) != nil {
		return "", fmt.Errorf("the certificate names no node: %.300q should be up to 253 lower-case letters, digits, '-' and '.'", name)
	}
	return name, nil
}

// JoinRequest is the JSON body of a POST to JoinPath. That has the join token as its bearer
// token, or else comes with the node's certificate from a CA that the cloud trusts for joins.
type JoinRequest struct {
	Node string `json:"node"`
	// CSR proves that the node has its key. It is DER, and only its key is used.
	CSR []byte `json:"csr"`
}

// JoinResponse is the JSON body of a successful join. A refusal is plain text.
type JoinResponse struct {
	// Certificate is DER.
	Certificate []byte `json:"certificate"`
}

// CheckNodeName says why a name could not be that of a Node.
func CheckNodeName(name string) error {
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return fmt.Errorf("%q is no node name: use up to 253 lower-case letters, digits, '-' and '.', with a letter or digit at each end", name)
	}
	return nil
}
