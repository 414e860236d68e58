package core

import (
	"context"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

// gateway stands between a cloud and the apiserver. It can hold back the watches of ConfigMaps, and meddle with the cloud's own calls.
type gateway struct {
	url     string
	delay   atomic.Int64
	meddler atomic.Pointer[meddler]
}

// meddler may change a call, or answer it and say so.
type meddler func(http.ResponseWriter, *http.Request) (answered bool)

func newGateway(s *site.Site) *gateway {
	s.T.Helper()
	target, err := url.Parse(s.Cluster.URL)
	s.Must(err)
	g := &gateway{}
	proxy := &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport: api.New(s.Cluster.URL, "").HTTP.Transport, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		ModifyResponse: func(response *http.Response) error {
			if r := response.Request; r.URL.Query().Has("watch") && r.URL.Path == s.Path("configmaps") {
				response.Body = delayedBody{response.Body, r.Context(), g}
			}
			return nil
		},
	}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if meddle := g.meddler.Load(); meddle == nil || r.UserAgent() != "metarelay-cloud" || !(*meddle)(w, r) {
			proxy.ServeHTTP(w, r)
		}
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	s.T.Cleanup(server.Close)
	g.url = server.URL
	return g
}

// kubeconfig leads through the gateway.
func (g *gateway) kubeconfig(s *site.Site, token string) string {
	return s.Kubeconfig("cloud", api.New(g.url, token))
}

func (g *gateway) meddle(m meddler) { g.meddler.Store(&m) }

func (g *gateway) stopMeddling() { g.meddler.Store(nil) }

// delayWatches holds for what is already held back too.
func (g *gateway) delayWatches(delay time.Duration) { g.delay.Store(int64(delay)) }

type delayedBody struct {
	io.ReadCloser
	request context.Context
	gateway *gateway
}

func (b delayedBody) Read(into []byte) (int, error) {
	n, err := b.ReadCloser.Read(into)
	for arrived := time.Now(); time.Since(arrived) < time.Duration(b.gateway.delay.Load()) && b.request.Err() == nil; {
		time.Sleep(10 * time.Millisecond)
	}
	return n, err
}
