package memnet

import (
	"bytes"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// pipe is one direction. A write never blocks: TLS writes under a mutex, and
// virtual time would stand still for a second goroutine that waits for it.
type pipe struct {
	mu       sync.Mutex
	changed  *sync.Cond
	buffer   bytes.Buffer
	deadline time.Time
	timer    *time.Timer
	// ended is the writer's close, and abandoned the reader's.
	ended, abandoned bool
}

func newPipe() *pipe {
	p := &pipe{}
	p.changed = sync.NewCond(&p.mu)
	return p
}

func (p *pipe) change(do func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	do()
	p.changed.Broadcast()
}

type conn struct {
	host          *Host
	in, out       *pipe
	local, remote net.Addr
}

func (c *conn) Read(into []byte) (int, error) {
	p := c.in
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		switch {
		case p.abandoned:
			return 0, &net.OpError{Op: "read", Err: net.ErrClosed}
		case !p.deadline.IsZero() && !time.Now().Before(p.deadline):
			return 0, &net.OpError{Op: "read", Err: os.ErrDeadlineExceeded}
		case p.buffer.Len() > 0:
			return p.buffer.Read(into)
		case p.ended:
			return 0, io.EOF
		}
		p.changed.Wait()
	}
}

func (c *conn) Write(data []byte) (n int, err error) {
	c.out.change(func() {
		if c.out.ended || c.out.abandoned {
			err = &net.OpError{Op: "write", Err: syscall.EPIPE}
			return
		}
		n, err = c.out.buffer.Write(data)
	})
	return n, err
}

func (c *conn) shut() {
	c.in.change(func() { c.in.abandoned = true })
	c.out.change(func() { c.out.ended = true })
}

func (c *conn) Close() error {
	c.shut()
	c.host.network.mu.Lock()
	defer c.host.network.mu.Unlock()
	delete(c.host.conns, c)
	return nil
}

func (c *conn) SetReadDeadline(t time.Time) error {
	p := c.in
	p.change(func() {
		p.deadline = t
		if p.timer != nil {
			p.timer.Stop()
		}
		if time.Until(t) > 0 {
			p.timer = time.AfterFunc(time.Until(t), func() { p.change(func() {}) })
		}
	})
	return nil
}

func (c *conn) SetDeadline(t time.Time) error    { return c.SetReadDeadline(t) }
func (c *conn) SetWriteDeadline(time.Time) error { return nil }
func (c *conn) LocalAddr() net.Addr              { return c.local }
func (c *conn) RemoteAddr() net.Addr             { return c.remote }
