package usage

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
)

// The IP and TCP headers of a packet, with the timestamps that Linux sends.
const headersV4, headersV6 = 52, 72

// Dialer opens a connection.
type Dialer = func(ctx context.Context, network, address string) (net.Conn, error)

// Meter counts the IP bytes of connections. The zero value is ready.
type Meter struct {
	bytes atomic.Int64

	mu sync.Mutex
	// open has, for each connection, the overhead that has been counted.
	open map[*meteredConn]int64
}

// Through returns a dialer whose connections are counted.
func (m *Meter) Through(dial Dialer) Dialer {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		metered := &meteredConn{conn, m}
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.open == nil {
			m.open = map[*meteredConn]int64{}
		}
		m.open[metered] = 0
		return metered, nil
	}
}

// Take returns the bytes since the last call.
func (m *Meter) Take() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	for c := range m.open {
		m.countOverhead(c)
	}
	return m.bytes.Swap(0)
}

// countOverhead needs mu held.
func (m *Meter) countOverhead(c *meteredConn) {
	if counted, open := m.open[c]; open {
		m.open[c] = max(c.overhead(), counted)
		m.bytes.Add(m.open[c] - counted)
	}
}

type meteredConn struct {
	net.Conn
	meter *Meter
}

func (c *meteredConn) Read(into []byte) (int, error) {
	n, err := c.Conn.Read(into)
	c.meter.bytes.Add(int64(n))
	return n, err
}

func (c *meteredConn) Write(data []byte) (int, error) {
	n, err := c.Conn.Write(data)
	c.meter.bytes.Add(int64(n))
	return n, err
}

func (c *meteredConn) Close() error {
	c.meter.mu.Lock()
	c.meter.countOverhead(c)
	delete(c.meter.open, c)
	c.meter.mu.Unlock()
	return c.Conn.Close()
}

// overhead is the headers so far, and what has been sent again.
func (c *meteredConn) overhead() int64 {
	tcp, is := c.Conn.(*net.TCPConn)
	if !is {
		return 0
	}
	packets, resent := packetsOf(tcp)
	if peer, _ := tcp.RemoteAddr().(*net.TCPAddr); peer != nil && peer.IP.To4() == nil {
		return packets*headersV6 + resent
	}
	return packets*headersV4 + resent
}
