package api

import (
	"context"
	"io"
	"net/http"
	"slices"
	"sync"

	"github.com/coder/websocket"
)

// Message is one message of a WebSocket.
type Message struct {
	Type websocket.MessageType
	Data string
}

// Socket is a watch over a WebSocket.
type Socket struct {
	*websocket.Conn
	Header http.Header

	mu       sync.Mutex
	messages []Message
	end      error
}

// Dial opens a WebSocket as fabric8's Java client does, with the server as its Origin. Nothing is read from it yet.
func (c Client) Dial(ctx context.Context, uri string, subprotocols ...string) (*Socket, error) {
	header := c.With("Origin", c.URL).Header
	if c.Token != "" {
		header.Set("Authorization", "Bearer "+c.Token)
	}
	conn, response, err := websocket.Dial(ctx, c.URL+uri, &websocket.DialOptions{HTTPClient: c.HTTP, HTTPHeader: header, Subprotocols: subprotocols}) //nolint:bodyclose // Dial closes it
	if err != nil && response != nil && response.Body != nil {
		body, _ := io.ReadAll(response.Body) // the code says enough without it
		return nil, Answer{Code: response.StatusCode, Body: body}.Err()
	}
	if err != nil {
		return nil, err
	}
	conn.SetReadLimit(-1)
	context.AfterFunc(ctx, func() { _ = conn.CloseNow() })
	return &Socket{Conn: conn, Header: response.Header}, nil
}

// Record reads until the socket ends.
func (s *Socket) Record() {
	for s.End() == nil {
		kind, data, err := s.Read(context.Background())
		s.mu.Lock()
		if err == nil {
			s.messages = append(s.messages, Message{kind, string(data)})
		}
		s.end = err
		s.mu.Unlock()
	}
}

// Messages returns those recorded so far.
func (s *Socket) Messages() []Message {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.messages)
}

// End returns why the socket has ended, or nil.
func (s *Socket) End() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.end
}
