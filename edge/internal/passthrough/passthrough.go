// Package passthrough keeps the kubernetes Service as it was for the pods that are not to use the edge: those that
// have opted out, and those that ran before the kubelet was behind it, and so have not loaded the node's CA.
// kube-proxy leads their connections to the edge like any other's. The edge passes them on to the apiserver unread.
package passthrough

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/metarelay/metarelay/edge/internal/pods"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/flow"
)

const (
	entry = "apiservers"
	// maxConnections bounds those that are passed through, or wait to be sorted. A further one is closed.
	maxConnections = 1024
	dialTimeout    = 3 * time.Second
)

// Options are a switch's parts.
type Options struct {
	Store *store.Store
	Pods  *pods.Table
	// Service returns the kubernetes Service's address.
	Service func(context.Context) netip.AddrPort
}

// Switch sorts the connections to the kubernetes Service.
type Switch struct {
	// Fixed.
	options     Options
	connections *semaphore.Weighted

	// mu is held while the store is written, so that it has the changes in order.
	mu         sync.Mutex
	apiservers []netip.AddrPort
}

// New returns a switch that knows the apiservers that it knew before.
func New(options Options) *Switch {
	s := &Switch{options: options, connections: semaphore.NewWeighted(maxConnections)}
	_ = json.Unmarshal(options.Store.Entries(store.Node)[entry], &s.apiservers) // kube-proxy's next read tells
	return s
}

// SetApiservers takes the Service's real endpoints. While all are down it has none, and the last are the best guess.
func (s *Switch) SetApiservers(endpoints []netip.AddrPort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(endpoints) == 0 || slices.Equal(endpoints, s.apiservers) {
		return
	}
	s.apiservers = endpoints
	text, _ := json.Marshal(endpoints) //nolint:errchkjson // plain fields only
	s.options.Store.Save(store.Node, map[string][]byte{entry: text})
}

// sort returns the connection for the edge to serve, or nil when it has dealt with it. to is what its client has dialed.
func (s *Switch) sort(ctx context.Context, conn net.Conn, to netip.AddrPort) net.Conn {
	if to != s.options.Service(ctx) {
		return conn
	}
	served := viaService{conn, net.TCPAddrFromAddrPort(to)}
	way := awaitWay(ctx, s.options.Pods, AddressOf(conn.RemoteAddr()))
	if way == toEdge {
		return served
	}
	apiserver, err := s.dial(ctx)
	switch {
	case err == nil:
		splice(ctx, conn, apiserver)
	case way == toEither:
		return served
	}
	_ = conn.Close() // nobody is left to tell
	return nil
}

func (s *Switch) dial(ctx context.Context) (net.Conn, error) {
	s.mu.Lock()
	endpoints := s.apiservers
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	failure := errors.New("no apiserver is known")
	for _, i := range rand.Perm(len(endpoints)) {
		conn, err := (&net.Dialer{}).DialContext(ctx, "tcp", endpoints[i].String())
		if err == nil {
			return conn, nil
		}
		failure = err
	}
	return nil, failure
}

// splice returns when both directions have ended, one has failed, or ctx has ended.
func splice(ctx context.Context, client, apiserver net.Conn) {
	ctx, end := context.WithCancel(ctx)
	defer end()
	context.AfterFunc(ctx, func() { _, _ = client.Close(), apiserver.Close() }) // nobody is left to tell
	var directions sync.WaitGroup
	for _, pair := range [][2]net.Conn{{client, apiserver}, {apiserver, client}} {
		directions.Go(func() {
			if _, err := io.Copy(pair[0], pair[1]); err != nil || flow.CloseWrite(pair[0]) != nil {
				end()
			}
		})
	}
	directions.Wait()
}

// viaService has the Service's address as its own, so that it is shown a certificate for that.
type viaService struct {
	net.Conn
	service *net.TCPAddr
}

func (c viaService) LocalAddr() net.Addr { return c.service }

// AddressOf returns the address of one end of a TCP connection.
func AddressOf(end net.Addr) netip.Addr {
	tcp, _ := end.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap()
}
