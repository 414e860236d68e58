// Package faultlink is a TCP proxy on loopback that counts bytes and can be made
// slow, silent or dead, as a node's uplink can.
package faultlink

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Conditions describe the link. The zero value is a perfect one.
type Conditions struct {
	// Down closes every connection, new ones too.
	Down bool
	// Silent loses every byte and closes nothing. A connection that has lost bytes stays dead.
	Silent bool
	// Stalled holds the cloud's bytes back, to deliver them later.
	Stalled bool
	// Delay is one way. BitsPerSecond is for each direction, and 0 for no limit.
	Delay         time.Duration
	BitsPerSecond int64
	// DropAfter closes each connection in the middle of whatever it carries, once that many bytes have come down it.
	DropAfter int64
}

// Link is a running proxy.
type Link struct {
	// Address is where nodes connect.
	Address  string
	listener net.Listener
	dial     Dial
	bytes    atomic.Int64
	// packets counts those of the connections that are closed.
	packets     atomic.Int64
	connections atomic.Int64
	conditions  atomic.Pointer[Conditions]
	running     sync.WaitGroup

	mu     sync.Mutex
	target string
	open   map[*connection]struct{}
}

type connection struct {
	node, cloud net.Conn
	link        *Link
	dead        atomic.Bool
	closed      chan struct{}
	once        sync.Once
}

func (c *connection) close() {
	c.once.Do(func() {
		c.link.packets.Add(packetsOf(c.node))
		close(c.closed)
		_, _ = c.node.Close(), c.cloud.Close()
	})
}

// Dial opens a connection.
type Dial func(ctx context.Context, network, address string) (net.Conn, error)

// Start proxies to a target.
func Start(target string) (*Link, error) {
	listener, err := (&net.ListenConfig{Control: limitSegments}).Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	return StartOn(listener, (&net.Dialer{}).DialContext, target), nil
}

// StartOn is Start on another network than the machine's.
func StartOn(listener net.Listener, dial Dial, target string) *Link {
	l := &Link{Address: listener.Addr().String(), listener: listener, dial: dial, target: target, open: map[*connection]struct{}{}}
	l.conditions.Store(&Conditions{})
	l.running.Go(func() {
		for node, err := l.listener.Accept(); err == nil; node, err = l.listener.Accept() {
			l.connections.Add(1)
			l.running.Go(func() { l.serve(node) })
		}
	})
	return l
}

// Close stops the proxy.
func (l *Link) Close() {
	_ = l.listener.Close()
	l.Cut()
	l.running.Wait()
}

// Set changes the conditions.
func (l *Link) Set(c Conditions) {
	l.conditions.Store(&c)
	if c.Down {
		l.Drop()
	}
}

// Cut takes the link down.
func (l *Link) Cut() { l.Set(Conditions{Down: true}) }

// Mend makes the link perfect.
func (l *Link) Mend() { l.Set(Conditions{}) }

// Drop closes the connections that are open.
func (l *Link) Drop() { l.each((*connection).close) }

// Abandon closes the node's side of the open connections, and leaves the cloud believing in them.
func (l *Link) Abandon() {
	l.each(func(c *connection) {
		c.dead.Store(true)
		_ = c.node.Close()
	})
}

func (l *Link) each(do func(*connection)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.open {
		do(c)
	}
}

// Retarget sends new connections elsewhere, as a load balancer would.
func (l *Link) Retarget(target string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.target = target
}

// Bytes counts what has crossed in both directions, TLS included.
func (l *Link) Bytes() int64 { return l.bytes.Load() }

// IPBytes adds the headers of the packets between the node and the proxy, acknowledgements included. Only Linux tells of those.
func (l *Link) IPBytes() int64 {
	const headers = 52
	packets := l.packets.Load()
	l.each(func(c *connection) { packets += packetsOf(c.node) })
	return l.Bytes() + headers*packets
}

// Connections counts the attempts to connect.
func (l *Link) Connections() int64 { return l.connections.Load() }

func (l *Link) serve(node net.Conn) {
	defer node.Close()
	l.mu.Lock()
	target := l.target
	l.mu.Unlock()
	if l.conditions.Load().Down {
		return
	}
	cloud, err := l.dial(context.Background(), "tcp", target)
	if err != nil {
		return
	}
	c := &connection{node: node, cloud: cloud, link: l, closed: make(chan struct{})}
	l.mu.Lock()
	l.open[c] = struct{}{}
	l.mu.Unlock()
	if l.conditions.Load().Down {
		c.close()
	}
	var directions sync.WaitGroup
	directions.Go(func() { l.carry(c, node, cloud) })
	l.carry(c, cloud, node)
	directions.Wait()
	c.close()
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.open, c)
}

type segment struct {
	data []byte
	due  time.Time
}

// carry has a deep buffer, as slow links do: a sender that does not pace itself fills it.
func (l *Link) carry(c *connection, from, to net.Conn) {
	segments := make(chan segment, 4096)
	go func() {
		defer close(segments)
		var free time.Time // when the line has sent what it has
		for buffer := make([]byte, 64<<10); ; {
			size := len(buffer)
			if l.conditions.Load().BitsPerSecond > 0 {
				size = 1460
			}
			n, err := from.Read(buffer[:size])
			if err != nil {
				return
			}
			conditions := l.conditions.Load()
			if now := time.Now(); free.Before(now) {
				free = now
			}
			if conditions.BitsPerSecond > 0 {
				free = free.Add(time.Duration(n) * 8 * time.Second / time.Duration(conditions.BitsPerSecond))
			}
			segments <- segment{append([]byte(nil), buffer[:n]...), free.Add(conditions.Delay)}
		}
	}()
	var carried int64
	for s := range segments {
		c.sleep(time.Until(s.due))
		for to == c.node && l.conditions.Load().Stalled && c.sleep(10*time.Millisecond) { //nolint:revive // the sleep is the body
		}
		conditions := l.conditions.Load()
		// What a stalled link has held back must not slip through as it is cut.
		if conditions.Down {
			c.close()
		}
		if conditions.Silent {
			c.dead.Store(true)
		}
		if c.dead.Load() {
			continue
		}
		carried += int64(len(s.data))
		over := to == c.node && conditions.DropAfter > 0 && carried > conditions.DropAfter
		if over {
			s.data = s.data[:max(int64(len(s.data))-(carried-conditions.DropAfter), 0)]
		}
		l.bytes.Add(int64(len(s.data)))
		if _, err := to.Write(s.data); err != nil || over {
			c.close()
		}
	}
	if !c.dead.Load() {
		c.close()
	}
}

// sleep says whether the connection is still open afterwards.
func (c *connection) sleep(d time.Duration) bool {
	if d <= 0 {
		return true
	}
	select {
	case <-time.After(d):
		return true
	case <-c.closed:
		return false
	}
}
