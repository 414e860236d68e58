package api

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// Conn is a connection on which the test itself writes and reads the bytes. It fails when it has been open for longer than a request may take.
type Conn struct {
	net.Conn
	in *bufio.Reader
}

func (c *Conn) Read(into []byte) (int, error) { return c.in.Read(into) }

// CloseWrite closes the direction to the server.
func (c *Conn) CloseWrite() error {
	halves, _ := c.Conn.(interface{ CloseWrite() error }) // both TCP and TLS have it
	return halves.CloseWrite()
}

// OverHTTP1 returns the client without HTTP/2.
func (c Client) OverHTTP1() Client {
	c.HTTP = &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableCompression: true}}
	return c
}

// Begin writes the head of an HTTP/1.1 request, with nothing added but Host and the token. The connection is closed when ctx ends.
func (c Client) Begin(ctx context.Context, method, uri string) (*Conn, error) {
	server, err := url.Parse(c.URL)
	if err != nil {
		return nil, err
	}
	socket, err := (&net.Dialer{}).DialContext(ctx, "tcp", server.Host)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	_ = socket.SetDeadline(time.Now().Add(requestTimeout))
	conn := &Conn{Conn: socket}
	if server.Scheme == "https" {
		conn.Conn = tls.Client(socket, &tls.Config{InsecureSkipVerify: true})
	}
	conn.in = bufio.NewReader(conn.Conn)
	var head strings.Builder
	fmt.Fprintf(&head, "%s %s HTTP/1.1\r\nHost: %s\r\n", method, uri, server.Host)
	if c.Token != "" {
		fmt.Fprintf(&head, "Authorization: Bearer %s\r\n", c.Token)
	}
	_ = c.Header.Write(&head)
	_, err = io.WriteString(conn, head.String()+"\r\n")
	return conn, err
}

// Response reads the head of the next response.
func (c *Conn) Response(method string) (*http.Response, error) {
	return http.ReadResponse(c.in, &http.Request{Method: method})
}

// Answer reads all of the next response.
func (c *Conn) Answer(method string) Answer {
	response, err := c.Response(method)
	if err != nil {
		return Answer{Body: []byte(err.Error())}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return Answer{Body: []byte(err.Error())}
	}
	return Answer{Code: response.StatusCode, Header: response.Header, Body: body}
}

// Upgrade asks to switch to a protocol. The connection is of use if the answer is 101.
func (c Client) Upgrade(ctx context.Context, method, uri, protocol string) (*Conn, Answer) {
	conn, err := c.With("Connection", "Upgrade").With("Upgrade", protocol).Begin(ctx, method, uri)
	if err != nil {
		return nil, Answer{Body: []byte(err.Error())}
	}
	return conn, conn.Answer(method)
}
