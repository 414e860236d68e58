package cluster

import (
	"context"
	"io"
	"net/http"
	"net/url"
	"time"
)

const (
	probeTimeout = 4 * time.Second
	maxProbeBody = 64 << 10
)

// prober asks about the apiserver itself, outside the rate limit, so that a busy cloud does not take it for a silent one.
type prober struct {
	client *http.Client
	base   *url.URL
}

type probeAnswer struct {
	code int
	body string
}

func (p prober) get(ctx context.Context, path string) (probeAnswer, error) {
	return p.do(ctx, http.MethodGet, p.base.JoinPath(path).String(), "")
}

// ping is answered by the apiserver's HTTP server, before any authenticator or authorizer.
func (p prober) ping(ctx context.Context) (probeAnswer, error) {
	return p.do(ctx, http.MethodOptions, p.base.String(), "*")
}

// do sends target, if there is one, in place of the address's path.
func (p prober) do(ctx context.Context, method, address, target string) (probeAnswer, error) {
	ctx, cancel := context.WithTimeout(Quiet(ctx), probeTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return probeAnswer{}, err
	}
	request.URL.Opaque = target
	response, err := p.client.Do(request)
	if err != nil {
		return probeAnswer{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxProbeBody))
	return probeAnswer{response.StatusCode, string(body)}, err
}

// fromBalancer says whether something in front of the apiserver has answered in its place.
func (a probeAnswer) fromBalancer() bool {
	return a.code == http.StatusBadGateway || a.code == http.StatusServiceUnavailable || a.code == http.StatusGatewayTimeout
}
