package serve

import (
	"bufio"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	gatherBytes = 128 << 10
	// gatherTime bounds the wait of other streams, and of a peer that must read before it lets more come.
	gatherTime = time.Millisecond
)

// Gathering prepares a TLS server for Gather, and returns the listener to serve on.
func Gathering(l net.Listener, server *http.Server) (net.Listener, *http.Server) {
	if l == nil {
		return nil, server
	}
	server.ConnContext = func(ctx context.Context, c net.Conn) context.Context {
		if secured, ok := c.(*tls.Conn); ok {
			c = secured.NetConn()
		}
		return context.WithValue(ctx, connKey{}, c)
	}
	return gatheringListener{l}, server
}

// Gather joins the writes to a request's connection until done is called. TLS and HTTP/2
// cut a large answer into hundreds, each of which would be a system call and a wake-up of the client.
func Gather(ctx context.Context) (done func()) {
	c, ok := ctx.Value(connKey{}).(*gatheringConn)
	if !ok {
		return func() {}
	}
	c.answers.Add(1)
	// What is left goes with the next write, or when its time is up.
	return func() { c.answers.Add(-1) }
}

type connKey struct{}

type gatheringListener struct{ net.Listener }

func (l gatheringListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &gatheringConn{Conn: c}, nil
}

type gatheringConn struct {
	net.Conn
	answers atomic.Int32

	mu sync.Mutex
	// buffer is nil while nothing waits. Otherwise a flush is due.
	buffer *bufio.Writer
	err    error
}

var gatherBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, gatherBytes) }}

func (c *gatheringConn) Write(data []byte) (n int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	gather := c.answers.Load() > 0
	switch {
	case c.err != nil:
		return 0, c.err
	case c.buffer == nil && !gather:
		return c.Conn.Write(data)
	case c.buffer == nil:
		c.buffer, _ = gatherBuffers.Get().(*bufio.Writer)
		c.buffer.Reset(c.Conn)
		time.AfterFunc(gatherTime, c.flush)
	}
	if n, err = c.buffer.Write(data); err == nil && !gather {
		err = c.buffer.Flush()
	}
	return n, err
}

func (c *gatheringConn) flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.err = c.buffer.Flush()
	c.buffer.Reset(nil)
	gatherBuffers.Put(c.buffer)
	c.buffer = nil
}
