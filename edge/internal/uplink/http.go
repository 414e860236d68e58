package uplink

import (
	"context"
	"fmt"
	"io"
	"sync"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// maxWideWindows bounds what can wait in memory for clients that do not read their forwarded answers.
const maxWideWindows = 32

// SentError is the failure of a request that may have reached the apiserver.
type SentError struct{ Err error }

func (e SentError) Error() string { return fmt.Sprintf("no answer came: %v", e.Err) }
func (e SentError) Unwrap() error { return e.Err }

// Response is the apiserver's answer to a forwarded request. It is its body's reader.
type Response struct {
	*protocol.Response
	ctx    context.Context
	stream *Stream
	piece  []byte
	end    bool
	owed   uint32 // bytes read, for which the cloud has no credit yet
	window uint32
	// release gives the window back.
	release func()
}

// RoundTrip forwards a request, once, and waits for the head of its answer until
// headCtx ends. The body can be read until ctx ends.
func (u *Uplink) RoundTrip(ctx, headCtx context.Context, request *protocol.Request) (*Response, error) {
	guarded, done := u.Guard(headCtx, 0)
	defer done()
	response := &Response{ctx: ctx, window: protocol.BodyWindow, release: sync.OnceFunc(func() { u.wideWindows.Add(-1) })}
	if u.wideWindows.Add(1) > maxWideWindows {
		response.release()
		response.window = protocol.NarrowWindow
	}
	request.Narrow = response.window == protocol.NarrowWindow
	s, err := u.Open(guarded, request)
	if err != nil {
		response.release()
		return nil, err
	}
	head, err := Expect[*protocol.Response](guarded, s)
	if err == nil && (head.Status < 200 || head.Status > 599) {
		err = fmt.Errorf("the apiserver answered with status %d", head.Status)
	}
	if err != nil {
		s.Close()
		response.release()
		if protocol.Unsupported.Is(err) || protocol.CloudForbidden.Is(err) {
			return nil, err
		}
		return nil, SentError{err}
	}
	response.Response, response.stream = head, s
	return response, nil
}

func (r *Response) Read(into []byte) (int, error) {
	for len(r.piece) == 0 {
		if r.end {
			return 0, io.EOF
		}
		if r.owed >= r.window/4 {
			r.stream.Send(&protocol.Credit{Bytes: r.owed})
			r.owed = 0
		}
		body, err := Expect[*protocol.Body](r.ctx, r.stream)
		if err != nil {
			return 0, err
		}
		r.piece, r.end = body.Data, body.End
		r.owed += uint32(min(len(body.Data), protocol.BodyWindow)) //nolint:gosec // bounded right here
	}
	n := copy(into, r.piece)
	r.piece = r.piece[n:]
	return n, nil
}

// Close ends the request.
func (r *Response) Close() {
	r.stream.Close()
	r.release()
}
