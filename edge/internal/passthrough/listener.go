package passthrough

import (
	"context"
	"net"
	"sync"
)

type accepted struct {
	conn net.Conn
	err  error
}

// listener gives a server the connections that are for the edge. Sorting one holds up no other.
type listener struct {
	net.Listener
	sorter   *Switch
	accepted chan accepted
	ctx      context.Context
	stop     context.CancelFunc
	start    sync.Once
	jobs     sync.WaitGroup
}

// Listener returns one without the connections that are passed through. They end when it is closed.
func (s *Switch) Listener(all net.Listener) net.Listener {
	if all == nil {
		return nil
	}
	l := &listener{Listener: all, sorter: s, accepted: make(chan accepted)}
	l.ctx, l.stop = context.WithCancel(context.Background())
	return l
}

func (l *listener) Accept() (net.Conn, error) {
	l.start.Do(func() { l.jobs.Go(l.acceptAll) })
	select {
	case next := <-l.accepted:
		return next.conn, next.err
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	l.start.Do(func() {})
	l.stop()
	defer l.jobs.Wait()
	return l.Listener.Close()
}

func (l *listener) acceptAll() {
	for l.ctx.Err() == nil {
		conn, err := l.Listener.Accept()
		tcp, isTCP := conn.(*net.TCPConn)
		if !isTCP {
			l.hand(conn, err)
			continue
		}
		switch to := dialed(tcp); {
		case !to.IsValid() || to.Addr() == AddressOf(tcp.LocalAddr()):
			l.hand(conn, nil)
		case l.sorter.connections.TryAcquire(1):
			l.jobs.Go(func() {
				defer l.sorter.connections.Release(1)
				if served := l.sorter.sort(l.ctx, conn, to); served != nil {
					l.hand(served, nil)
				}
			})
		default:
			_ = conn.Close() // its client tries again
		}
	}
}

func (l *listener) hand(conn net.Conn, err error) {
	select {
	case l.accepted <- accepted{conn, err}:
	case <-l.ctx.Done():
		if conn != nil {
			_ = conn.Close() // the edge is stopping
		}
	}
}
