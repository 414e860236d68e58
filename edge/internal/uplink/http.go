package uplink

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"sync"

	"github.com/metarelay/metarelay/internal/flow"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxWideWindows bounds what can wait in memory for clients that do not read their forwarded answers.
	maxWideWindows = 32
	// An upgraded connection may be idle for days, so its window begins narrow. These bound by how much all grow, and one token's.
	// With the narrow windows of all forwarded requests, that stays below the link's backlog.
	tunnelWindows, tunnelWindowsEach = 6 << 20, 4 << 20
)

// ErrOldCloud refuses a request that only a cloud with protocol.FeatureTunnels can forward.
var ErrOldCloud = errors.New("metarelay-cloud is older than this node, and does not relay exec, attach, " +
	"port-forward, other upgraded connections or streamed bodies: upgrade it, or use the apiserver for them")

// SentError is the failure of a request that may have reached the apiserver.
type SentError struct{ Err error }

func (e SentError) Error() string { return fmt.Sprintf("no answer came: %v", e.Err) }
func (e SentError) Unwrap() error { return e.Err }

// Response is the apiserver's answer to a forwarded request. It is its body's reader.
type Response struct {
	*protocol.Response
	stream *Stream
	bodies *bodies
	// release gives the window back.
	release func()
}

// RoundTrip forwards a request, once, and waits for the head of its answer until headCtx ends. The answer's
// body can be read until ctx ends. If the request has More, upload is its body, and is read until the answer is closed.
func (u *Uplink) RoundTrip(ctx, headCtx context.Context, request protocol.Request, upload io.Reader) (*Response, error) {
	guarded, done := u.Guard(headCtx, 0)
	defer done()
	if err := u.AwaitStart(guarded); err != nil {
		return nil, err
	}
	response, err := u.begin(ctx, &request)
	if err != nil {
		return nil, err
	}
	waiting, giveUp := context.WithCancelCause(guarded)
	defer giveUp(nil)
	defer context.AfterFunc(response.bodies.ctx, func() { giveUp(context.Cause(response.bodies.ctx)) })()
	if request.More {
		go response.bodies.upload(upload)
	}
	response.Response, err = Expect[*protocol.Response](waiting, response.stream)
	if err == nil && !expected(response.Status, &request) {
		err = fmt.Errorf("the apiserver answered with status %d", response.Status)
	}
	if err != nil {
		response.Close()
		if protocol.Unsupported.Is(err) || protocol.CloudForbidden.Is(err) {
			return nil, err
		}
		return nil, SentError{err}
	}
	return response, nil
}

func expected(status int, request *protocol.Request) bool {
	return status >= 200 && status <= 599 || status == http.StatusSwitchingProtocols && request.Upgrade != ""
}

// begin sends a request. If it fails, nothing was sent.
func (u *Uplink) begin(ctx context.Context, request *protocol.Request) (*Response, error) {
	state, _ := u.State()
	if err := fit(request, state); err != nil {
		return nil, err
	}
	window, release := u.takeWindow(request)
	request.Narrow = window.Size == protocol.NarrowWindow
	s, frame, err := u.add(request)
	if err != nil {
		release()
		return nil, err
	}
	response := &Response{stream: s, bodies: newBodies(ctx, s, window), release: release}
	// The next connection may be to an older cloud, which would make the request without its body.
	if s.session != state.Session || !s.divert(response.bodies) {
		response.Close()
		return nil, ErrOffline
	}
	s.send(frame, nil)
	return response, nil
}

// fit leaves out of a request what the cloud would drop, or says why it cannot be sent.
func fit(request *protocol.Request, link State) error {
	switch {
	case !link.Online():
		return ErrOffline
	case link.Tunnels:
		return nil
	case request.More || request.Upgrade != "":
		return ErrOldCloud
	}
	request.Header = maps.Clone(request.Header)
	maps.DeleteFunc(request.Header, func(name string, _ []string) bool { return !protocol.Forwarded(name) })
	return nil
}

func (u *Uplink) takeWindow(request *protocol.Request) (window flow.Window, release func()) {
	// The node trusts its cloud as far as it does with any other frame.
	window = flow.Window{Size: protocol.NarrowWindow, Granted: true, Tolerance: protocol.MaxDownstream}
	if request.Upgrade != "" {
		window.Budget, window.Client = u.windows, request.Token
		return window, func() {}
	}
	release = sync.OnceFunc(func() { u.wideWindows.Add(-1) })
	if u.wideWindows.Add(1) > maxWideWindows {
		release()
	} else {
		window.Size = protocol.BodyWindow
	}
	return window, release
}

func (r *Response) Read(into []byte) (int, error) { return r.bodies.down.Read(into) }

// Trailer returns the answer's trailers, once its body has been read.
func (r *Response) Trailer() map[string][]string { return r.bodies.down.Trailer() }

// Close ends the request.
func (r *Response) Close() {
	r.stream.Close()
	r.bodies.close()
	r.release()
}
