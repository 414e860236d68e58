// Package memnet is a network in memory. Its goroutines block only on channels and
// timers, so virtual time passes while they wait, as it would not on a socket.
package memnet

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"syscall"
)

// Network connects hosts by their listeners' addresses. The zero value is empty.
type Network struct {
	// mu also guards the hosts.
	mu        sync.Mutex
	listeners map[string]*listener
}

// Host is one life of one process.
type Host struct {
	network *Network
	dead    bool
	conns   map[*conn]struct{}
}

// NewHost returns a host with no listeners.
func (n *Network) NewHost() *Host { return &Host{network: n, conns: map[*conn]struct{}{}} }

// Listen takes an IP address and a port.
func (h *Host) Listen(_ context.Context, _, address string) (net.Listener, error) {
	parsed, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, err
	}
	n := h.network
	n.mu.Lock()
	defer n.mu.Unlock()
	if other := n.listeners[address]; other != nil && !other.host.dead {
		return nil, &net.OpError{Op: "listen", Err: syscall.EADDRINUSE}
	}
	if n.listeners == nil {
		n.listeners = map[string]*listener{}
	}
	const backlog = 256
	n.listeners[address] = &listener{host: h, address: net.TCPAddrFromAddrPort(parsed), waiting: make(chan *conn, backlog), closed: make(chan struct{})}
	return n.listeners[address], nil
}

// Dial connects at once, or is refused.
func (h *Host) Dial(_ context.Context, _, address string) (net.Conn, error) {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	l := h.network.listeners[address]
	if l == nil || l.host.dead || h.dead || len(l.waiting) == cap(l.waiting) {
		return nil, &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
	}
	up, down, from := newPipe(), newPipe(), &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 1}
	client := &conn{host: h, in: down, out: up, local: from, remote: l.address}
	server := &conn{host: l.host, in: up, out: down, local: l.address, remote: from}
	h.conns[client] = struct{}{}
	l.host.conns[server] = struct{}{}
	l.waiting <- server
	return client, nil
}

// Kill closes the host's connections, and lets it make or take no more. What it has sent still arrives.
func (h *Host) Kill() {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	h.dead = true
	for c := range h.conns {
		c.shut()
	}
}

type listener struct {
	host    *Host
	address *net.TCPAddr
	waiting chan *conn
	closed  chan struct{}
}

func (l *listener) Addr() net.Addr { return l.address }

func (l *listener) Accept() (net.Conn, error) {
	select {
	case c := <-l.waiting:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	n := l.host.network
	n.mu.Lock()
	defer n.mu.Unlock()
	select {
	case <-l.closed:
		return nil
	default:
	}
	close(l.closed)
	if n.listeners[l.address.String()] == l {
		delete(n.listeners, l.address.String())
	}
	for {
		select {
		case c := <-l.waiting:
			c.shut()
		default:
			return nil
		}
	}
}
