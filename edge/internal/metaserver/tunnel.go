package metaserver

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/internal/flow"
)

// tunnel passes on an answer that switches protocols, and then the bytes of both sides until the connection ends.
func (c *call) tunnel(response *source.Response) {
	conn, buffered, err := http.NewResponseController(c.w).Hijack()
	if err != nil {
		c.fail(fmt.Errorf("cannot switch protocols: %w", err))
		return
	}
	c.answers.WithLabelValues("apiserver").Inc()
	early, _ := buffered.Peek(buffered.Reader.Buffered()) // they are there
	client := &upgraded{Reader: io.MultiReader(bytes.NewReader(early), conn), conn: conn}
	defer client.Close()

	_ = conn.SetWriteDeadline(time.Now().Add(stallTimeout)) // the flush tells of a failure
	fmt.Fprint(buffered, "HTTP/1.1 101 Switching Protocols\r\n")
	_ = http.Header(response.Header).Write(buffered) // likewise
	fmt.Fprint(buffered, "\r\n")
	if buffered.Flush() == nil && conn.SetWriteDeadline(time.Time{}) == nil {
		response.Splice(client)
	}
}

// upgraded is a connection that no longer speaks HTTP. It implements uplink.Client.
type upgraded struct {
	io.Reader
	conn net.Conn
}

func (u *upgraded) Write(data []byte) (int, error) { return u.conn.Write(data) }

func (u *upgraded) CloseWrite() error { return flow.CloseWrite(u.conn) }

// Close leaves out TLS's farewell, which would wait for a client that does not read.
func (u *upgraded) Close() error {
	if secured, ok := u.conn.(*tls.Conn); ok {
		return secured.NetConn().Close()
	}
	return u.conn.Close()
}
