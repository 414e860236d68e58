package metaserver

import (
	"context"
	"encoding/base64"
	"io"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/coder/websocket"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/internal/header"
)

const (
	socketVersion = "13"
	socketKeySize = 16
)

// socketClient gets a watch over a WebSocket, each event as one message.
type socketClient struct {
	// Fixed.
	conn *websocket.Conn
	kind websocket.MessageType
	// ctx bounds the writes, and stall ends it when one takes too long.
	ctx     context.Context
	stall   *time.Timer
	reading sync.WaitGroup

	// begun is the message of an event that is larger than the body's buffer, until its last part.
	begun io.WriteCloser
}

// beginSocket answers the handshake, and calls gone when the client closes. With a refusal, it returns nil.
func (r *read) beginSocket(answer *source.Answer, format *render.Format, gone func()) (watchClient, error) {
	header.DropTokenProtocols(r.r.Header)
	if code, text := refuseHandshake(r.r.Header); code != 0 {
		r.refuseSocket(code, text)
		return nil, nil
	}
	if !soundKey(r.r.Header) {
		// The apiserver takes any key, and the library only what the standard allows.
		return nil, r.forward(apierrors.NewBadRequest("Sec-WebSocket-Key must be 16 bytes in base64"))
	}
	r.w.Header().Del("Cache-Control")
	r.describe(answer)
	// Like the apiserver, it takes any origin and echoes any subprotocol.
	conn, err := websocket.Accept(r.w, r.r, &websocket.AcceptOptions{InsecureSkipVerify: true, Subprotocols: header.List(r.r.Header, header.Protocols)})
	if err != nil {
		return nil, nil //nolint:nilerr // Accept has answered
	}
	ctx, giveUp := context.WithCancel(r.ctx())
	s := &socketClient{conn: conn, kind: websocket.MessageBinary, ctx: ctx, stall: time.AfterFunc(stallTimeout, giveUp)}
	s.stall.Stop()
	if format.UseMessages() {
		s.kind = websocket.MessageText
	}
	s.reading.Go(func() {
		defer giveUp()
		defer gone()
		s.ignoreMessages()
	})
	return s, nil
}

// refuseHandshake returns what the apiserver refuses a handshake with, or 0.
func refuseHandshake(h http.Header) (code int, text string) {
	_, badOrigin := url.ParseRequestURI(h.Get("Origin"))
	switch {
	case h.Get("Sec-Websocket-Key") == "":
		return http.StatusBadRequest, "mismatch challenge/response"
	case h.Get("Sec-Websocket-Version") != socketVersion:
		return http.StatusBadRequest, "missing or bad WebSocket Version"
	case badOrigin != nil:
		return http.StatusForbidden, ""
	case len(header.List(h, header.Protocols)) > 1:
		return http.StatusBadRequest, ""
	}
	return 0, ""
}

func soundKey(h http.Header) bool {
	key, err := base64.StdEncoding.DecodeString(h.Get("Sec-Websocket-Key"))
	return err == nil && len(key) == socketKeySize && len(h.Values("Sec-Websocket-Key")) == 1
}

// refuseSocket answers without a Status, as the apiserver's WebSocket library does.
func (r *read) refuseSocket(code int, text string) {
	r.noteRefusal(code, "the WebSocket handshake needs a key, version 13, a URL as its Origin, and at most one subprotocol besides a token")
	own := r.w.Header()
	clear(own)
	own["Content-Type"] = nil
	if r.r.Header.Get("Sec-Websocket-Version") != socketVersion {
		own.Set("Sec-Websocket-Version", socketVersion)
	}
	r.w.WriteHeader(code)
	_, _ = io.WriteString(r.w, text) // the client may have gone
}

// ignoreMessages reads until the connection ends. That is also what answers pings.
func (s *socketClient) ignoreMessages() {
	s.conn.SetReadLimit(-1) // nothing is kept
	for {
		_, message, err := s.conn.Reader(context.Background())
		if err == nil {
			_, err = io.Copy(io.Discard, message)
		}
		if err != nil {
			return
		}
	}
}

func (s *socketClient) writer(last bool) io.Writer { return messagePart{s, last} }
func (s *socketClient) added(b *body) error        { return b.flush(true) }
func (s *socketClient) flush() error               { return nil }

func (s *socketClient) end(torn bool) {
	defer s.reading.Wait()
	if torn || s.begun != nil {
		_ = s.conn.CloseNow() // the client may have gone
		return
	}
	_ = s.conn.Close(websocket.StatusNormalClosure, "") // likewise
}

func (s *socketClient) write(data []byte, last bool) (err error) {
	s.stall.Reset(stallTimeout)
	defer s.stall.Stop()
	if last && s.begun == nil {
		return s.conn.Write(s.ctx, s.kind, data)
	}
	if s.begun == nil {
		if s.begun, err = s.conn.Writer(s.ctx, s.kind); err != nil {
			return err
		}
	}
	if _, err := s.begun.Write(data); err != nil || !last {
		return err
	}
	whole := s.begun
	s.begun = nil
	return whole.Close()
}

// messagePart writes the next part of a message.
type messagePart struct {
	client *socketClient
	last   bool
}

func (m messagePart) Write(data []byte) (int, error) {
	if err := m.client.write(data, m.last); err != nil {
		return 0, err
	}
	return len(data), nil
}
