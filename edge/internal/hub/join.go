package hub

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/internal/endpoint"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const maxAnswer = 16 << 10

// join tries the node's credentials in turn, for as long as the cloud refuses them.
func (h *Hub) join(ctx context.Context, address string) error {
	credentials, err := h.options.Credentials()
	if err != nil {
		return err
	}
	var refusals []string
	for _, credential := range credentials {
		err := h.joinWith(ctx, address, credential)
		if !Refused(err) {
			return err
		}
		refusals = append(refusals, err.Error())
	}
	return refusedError(strings.Join(refusals, "; "))
}

// needsToken takes why the node's identity does not serve, and why it could not join again.
func needsToken(identityErr, joinErr error) error {
	text := identityErr.Error() + "; the node needs a new join token"
	if joinErr.Error() != identityErr.Error() {
		text += " (" + joinErr.Error() + ")"
	}
	return refusedError(text)
}

// joinWith trades a credential for an identity, and stores that.
func (h *Hub) joinWith(ctx context.Context, address string, credential identity.Credential) error {
	csr, err := identity.Request(h.options.Dir)
	if err != nil {
		return err
	}
	response, err := h.options.Dial.postJoin(ctx, address, protocol.JoinPath, credential, protocol.JoinRequest{Node: h.options.NodeName, CSR: csr})
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return answerError(response)
	}
	var answer protocol.JoinResponse
	if err := json.NewDecoder(io.LimitReader(response.Body, maxAnswer)).Decode(&answer); err != nil {
		return err
	}
	return h.adopt(answer.Certificate, response.TLS.PeerCertificates[1])
}

func (d Dialer) postJoin(ctx context.Context, address, path string, credential identity.Credential, join protocol.JoinRequest) (*http.Response, error) {
	body, err := json.Marshal(join)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+address+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	var shown []tls.Certificate
	otherCloud := refusedError("the server's CA is not the one that --cloud-ca-pin names: see `metarelay-cloud ca pin`")
	if credential.Certificate != nil {
		shown = append(shown, *credential.Certificate)
	} else {
		request.Header.Set("Authorization", "Bearer "+credential.Token)
		otherCloud = "the join token is for another cloud: the server's CA is not the one that the token pins"
	}
	response, err := d.newClient(address, credential.Pin, shown...).Do(request)
	if errors.Is(err, endpoint.ErrOtherCloud) {
		return nil, otherCloud
	}
	return response, plainCause(err)
}

func (h *Hub) adopt(certificate []byte, ca *x509.Certificate) error {
	node, err := identity.Save(h.options.Dir, certificate, ca)
	if err == nil {
		h.node.Store(node)
	}
	return err
}
