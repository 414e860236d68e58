package controlplane

import (
	"context"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"time"
)

// MostLag is longer than the three seconds for which an apiserver waits for its cache.
const MostLag = 4 * time.Second

// lagProxy stands between an apiserver and etcd. It holds back what the watches bring, and lets all else pass.
type lagProxy struct {
	url    string
	server *http.Server
	// lagging is false while the apiserver starts, which would otherwise take many times the lag.
	lagging atomic.Bool
	began   time.Time
	seed    uint64
}

var silent = log.New(io.Discard, "", 0)

func startLagProxy(ctx context.Context, etcd etcdClient) (*lagProxy, error) {
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	l := &lagProxy{url: "http://" + listener.Addr().String(), began: time.Now(), seed: rand.Uint64()}
	l.server = &http.Server{Protocols: plainHTTP2(), ErrorLog: silent, Handler: &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(&url.URL{Scheme: "http", Host: etcd.address}) },
		Transport: etcd.transport, ErrorLog: silent, ErrorHandler: abort,
		ModifyResponse: func(response *http.Response) error {
			if response.Request.URL.Path == "/etcdserverpb.Watch/Watch" {
				response.Body = holdBack(response.Request.Context(), response.Body, l.lag)
			}
			return nil
		},
	}}
	go func() { _ = l.server.Serve(listener) }() // it ends with close
	return l, nil
}

// abort fails a request as a broken connection does, so that no answer of a proxy's own passes for the server's.
func abort(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }

func (l *lagProxy) close() { _ = l.server.Close() }

// lag is the same for all watches, and is drawn anew every few seconds.
func (l *lagProxy) lag() time.Duration {
	if !l.lagging.Load() {
		return 0
	}
	period := uint64(time.Since(l.began) / MostLag)
	return time.Duration(rand.New(rand.NewPCG(l.seed, period)).Int64N(int64(MostLag)))
}

// heldBody is a body whose bytes each come late, and in order.
type heldBody struct {
	io.Closer
	ctx     context.Context
	pieces  chan piece
	current piece
}

type piece struct {
	data []byte
	err  error
	due  time.Time
}

// holdBack reads ahead, since the lags would add up if each piece waited for the one before.
func holdBack(ctx context.Context, body io.ReadCloser, lag func() time.Duration) *heldBody {
	b := &heldBody{Closer: body, ctx: ctx, pieces: make(chan piece, 4096)}
	go func() {
		buffer := make([]byte, 32<<10)
		for err := error(nil); err == nil; {
			var n int
			n, err = body.Read(buffer)
			select {
			case b.pieces <- piece{append([]byte(nil), buffer[:n]...), err, time.Now().Add(lag())}:
			case <-ctx.Done():
				return
			}
		}
	}()
	return b
}

func (b *heldBody) Read(into []byte) (int, error) {
	for len(b.current.data) == 0 && b.current.err == nil {
		b.current = b.next()
	}
	if len(b.current.data) == 0 {
		return 0, b.current.err
	}
	n := copy(into, b.current.data)
	b.current.data = b.current.data[n:]
	return n, nil
}

func (b *heldBody) next() piece {
	select {
	case p := <-b.pieces:
		select {
		case <-time.After(time.Until(p.due)):
			return p
		case <-b.ctx.Done():
		}
	case <-b.ctx.Done():
	}
	return piece{err: b.ctx.Err()}
}
