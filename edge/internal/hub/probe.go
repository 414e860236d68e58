package hub

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"

	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// ErrCannotTell is CheckJoin's for a cloud of the first release.
var ErrCannotTell = errors.New("the cloud is too old to say, and takes only tokens")

// Greet asks a cloud for a link without the means to have one, so that it disturbs no running edge. It returns the
// header of any answer. Without an error, the cloud admits the holder of the certificate, if there is one.
func (d Dialer) Greet(ctx context.Context, address, pin string, certificates ...tls.Certificate) (http.Header, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+address+protocol.LinkPath, nil)
	if err != nil {
		return nil, err
	}
	response, err := d.newClient(address, pin, certificates...).Do(request)
	if err != nil {
		return nil, plainCause(err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusUpgradeRequired || len(certificates) == 0 {
		return response.Header, nil
	}
	return response.Header, answerError(response)
}

// CheckJoin says whether a node would be admitted. It changes nothing on either side.
func (d Dialer) CheckJoin(ctx context.Context, address string, credential identity.Credential, request protocol.JoinRequest) error {
	response, err := d.postJoin(ctx, address, protocol.JoinCheckPath, credential, request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusNoContent:
		return nil
	case http.StatusNotFound:
		return ErrCannotTell
	}
	return answerError(response)
}
