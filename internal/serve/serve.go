// Package serve opens and runs the HTTP servers of either side.
package serve

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	"k8s.io/klog/v2"
)

const (
	headerTimeout = 30 * time.Second
	idleTimeout   = 90 * time.Second
	stopTimeout   = 2 * time.Second
	// By default, one HTTP/2 request whose body is not read takes its connection's whole buffer, and holds up the others' bodies.
	streamBuffer, connectionBuffer = 64 << 10, 2 << 20
)

// CheckAddress says why a setting's address could not be listened on. An empty one is off.
func CheckAddress(setting, address string) error {
	_, port, err := net.SplitHostPort(address)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil && address != "" {
		return fmt.Errorf("%s: %q is neither HOST:PORT nor :PORT", setting, address)
	}
	return nil
}

// Listeners opens ports so that all can be closed again if a later step of the start fails.
type Listeners struct {
	Listen func(ctx context.Context, network, address string) (net.Listener, error)

	opened []net.Listener
}

// Open listens on the address that a setting gave. An empty address gives no listener.
func (all *Listeners) Open(setting, address string) (net.Listener, error) {
	if address == "" {
		return nil, nil
	}
	l, err := all.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", setting, err)
	}
	all.opened = append(all.opened, l)
	return l, nil
}

// Close closes every listener.
func (all *Listeners) Close() {
	for _, l := range all.opened {
		_ = l.Close() // nothing was served on it
	}
}

// Job blocks until its context ends or it fails.
type Job = func(context.Context) error

// All runs jobs until ctx ends or one of them fails, and waits for all.
func All(ctx context.Context, jobs ...Job) error {
	all, ctx := errgroup.WithContext(ctx)
	for _, job := range jobs {
		all.Go(func() error { return job(ctx) })
	}
	return all.Wait()
}

// On is HTTP as a job.
func On(l net.Listener, server *http.Server) Job {
	return func(ctx context.Context) error { return HTTP(ctx, server, l) }
}

// HTTP serves until ctx ends, which also ends the requests' contexts. It uses TLS if the server has a TLSConfig.
func HTTP(ctx context.Context, server *http.Server, l net.Listener) error {
	if l == nil {
		<-ctx.Done()
		return nil
	}
	server.ReadHeaderTimeout, server.IdleTimeout = headerTimeout, idleTimeout
	server.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: streamBuffer, MaxReceiveBufferPerConnection: connectionBuffer}
	server.BaseContext = func(net.Listener) context.Context { return ctx }
	server.ErrorLog = log.New(serverLog{}, "", 0)
	upgrades := trackUpgrades(server)
	stopped := make(chan struct{})
	defer context.AfterFunc(ctx, func() {
		defer close(stopped)
		grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
		defer cancel()
		if server.Shutdown(grace) != nil {
			_ = server.Close() // a client has stopped reading
		}
		_ = upgrades.Acquire(grace, math.MaxInt64) // likewise
	})()
	var err error
	if server.TLSConfig != nil {
		err = server.ServeTLS(l, "", "")
	} else {
		err = server.Serve(l)
	}
	if !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serving on %s: %w", l.Addr(), err)
	}
	<-stopped
	return nil
}

// trackUpgrades returns a semaphore that is held by each request which may take its connection over. Shutdown does not wait for those.
func trackUpgrades(server *http.Server) *semaphore.Weighted {
	upgrades, handler := semaphore.NewWeighted(math.MaxInt64), server.Handler
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Upgrade") != "" && upgrades.TryAcquire(1) {
			defer upgrades.Release(1)
		}
		handler.ServeHTTP(w, r)
	})
	return upgrades
}

// serverLog keeps failed handshakes, which anyone can cause, out of the default log.
type serverLog struct{}

func (serverLog) Write(line []byte) (int, error) {
	if text := strings.TrimSpace(string(line)); strings.Contains(text, "panic") {
		klog.ErrorS(nil, "A request failed", "detail", text)
	} else {
		klog.V(2).InfoS("A connection failed", "detail", text)
	}
	return len(line), nil
}
