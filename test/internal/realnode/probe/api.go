package probe

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
)

const accountDir = "/var/run/secrets/kubernetes.io/serviceaccount/"

// Request is a call of the API, for a pod to make. It is the body of a POST to /api.
type Request struct {
	// Address is that of the pod's variables if it is empty.
	Address            string
	Method, Path, Body string
	// Anonymous leaves out the token.
	Anonymous bool
}

// Response is the outcome of a Request. If no answer came, Code is 0 and Body says why.
type Response struct {
	Code int
	Body string
	// Certificate is the server's, as DER.
	Certificate []byte
}

// account is a pod's in-cluster configuration. It is read once, as the least careful client would.
type account struct {
	address, token string
	client         *http.Client
}

func loadAccount() (account, error) {
	token, tokenErr := os.ReadFile(accountDir + "token")
	ca, caErr := os.ReadFile(accountDir + "ca.crt")
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	return account{
		address: net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")), token: string(token),
		client: &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}},
	}, errors.Join(tokenErr, caErr)
}

func (a account) call(ctx context.Context, r Request) Response {
	request, err := http.NewRequestWithContext(ctx, r.Method, "https://"+cmp.Or(r.Address, a.address)+r.Path, strings.NewReader(r.Body))
	if err != nil {
		return Response{Body: err.Error()}
	}
	request.Header.Set("Content-Type", "application/json")
	if !r.Anonymous {
		request.Header.Set("Authorization", "Bearer "+a.token)
	}
	response, err := a.client.Do(request)
	if err != nil {
		return Response{Body: err.Error()}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return Response{Body: err.Error()}
	}
	return Response{response.StatusCode, string(body), response.TLS.PeerCertificates[0].Raw}
}
