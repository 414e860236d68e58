package controlplane

import (
	"context"
	"crypto/tls"
	"errors"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
)

const healthPeriod = 250 * time.Millisecond

// Balancer sends each request to a random apiserver of those that are ready. It ends TLS, so only tokens pass it.
type Balancer struct {
	url      string
	server   *http.Server
	backends []*backend
	stop     context.CancelFunc
	checking sync.WaitGroup
}

// Served counts the requests that an apiserver has answered with a success.
type Served struct{ Watches, Reads, Writes int }

type backend struct {
	api.Client
	ready atomic.Bool

	mu sync.Mutex
	// served is by path.
	served map[string]Served
}

func startBalancer(ctx context.Context, certificate tls.Certificate, apiservers ...api.Client) (*Balancer, error) {
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	b := &Balancer{url: "https://" + listener.Addr().String()}
	ctx, b.stop = context.WithCancel(context.WithoutCancel(ctx))
	for _, apiserver := range apiservers {
		to := &backend{Client: api.New(apiserver.URL, apiserver.Token), served: map[string]Served{}}
		to.ready.Store(true)
		b.backends = append(b.backends, to)
		b.checking.Go(func() { to.checkHealth(ctx) })
	}
	b.server = &http.Server{TLSConfig: &tls.Config{Certificates: []tls.Certificate{certificate}}, ErrorLog: silent, Handler: &httputil.ReverseProxy{
		// RoundTrip picks the server.
		Rewrite: func(*httputil.ProxyRequest) {}, Transport: b, FlushInterval: -1, ErrorLog: silent, ErrorHandler: abort,
	}}
	go func() { _ = b.server.ServeTLS(listener, "", "") }() // it ends with close
	return b, nil
}

func (b *Balancer) close() {
	_ = b.server.Close()
	b.stop()
	b.checking.Wait()
}

func isWatch(r *http.Request) bool {
	watch, _ := strconv.ParseBool(r.URL.Query().Get("watch")) // no value is no watch
	return watch
}

// RoundTrip never repeats a request, as the first apiserver may have acted on it.
func (b *Balancer) RoundTrip(r *http.Request) (*http.Response, error) {
	ready := slices.DeleteFunc(slices.Clone(b.backends), func(to *backend) bool { return !to.ready.Load() })
	if len(ready) == 0 {
		return nil, errors.New("no apiserver is ready")
	}
	to := ready[rand.IntN(len(ready))]
	r = r.Clone(r.Context())
	r.URL.Scheme, r.URL.Host, _ = strings.Cut(to.URL, "://")
	response, err := to.HTTP.Transport.RoundTrip(r)
	if err == nil && response.StatusCode < http.StatusMultipleChoices {
		to.count(r)
	}
	return response, err
}

// Served counts what the prompt and the lagging apiserver have served, of the paths that have a text.
func (b *Balancer) Served(text string) (prompt, lagging Served) {
	return b.backends[0].sum(text), b.backends[1].sum(text)
}

func (to *backend) checkHealth(ctx context.Context) {
	for ctx.Err() == nil {
		to.ready.Store(to.Get(ctx, "/readyz").OK())
		select {
		case <-time.After(healthPeriod):
		case <-ctx.Done():
		}
	}
}

func (to *backend) count(r *http.Request) {
	to.mu.Lock()
	defer to.mu.Unlock()
	served := to.served[r.URL.Path]
	switch {
	case r.Method != http.MethodGet:
		served.Writes++
	case isWatch(r):
		served.Watches++
	default:
		served.Reads++
	}
	to.served[r.URL.Path] = served
}

func (to *backend) sum(text string) (total Served) {
	to.mu.Lock()
	defer to.mu.Unlock()
	for path, served := range to.served {
		if strings.Contains(path, text) {
			total = Served{total.Watches + served.Watches, total.Reads + served.Reads, total.Writes + served.Writes}
		}
	}
	return total
}
