package uplink

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"sync"

	"github.com/metarelay/metarelay/edge/internal/usage"
	"github.com/metarelay/metarelay/internal/channel"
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

// Request is one to forward.
type Request struct {
	protocol.Request
	// Upload is the body of a request that has More. It is read until the answer is closed.
	Upload  io.Reader
	Account usage.Account
	// Topic, unless it is empty, lets the request be compressed with others that have the same one and the same credential.
	Topic string
}

// Response is the apiserver's answer to a forwarded request. It is its body's reader.
type Response struct {
	*protocol.Response
	// stream is nil once a channel has it back.
	stream *Stream
	// channel is nil for a request with a stream of its own.
	channel *openChannel
	bodies  *bodies
	// whole takes the place of the bodies for an answer that has come in one frame.
	whole *bytes.Reader
	// release gives the window back.
	release func()
}

// RoundTrip forwards a request, once, and waits for the head of its answer until headCtx ends. The answer's body can be read until ctx ends.
func (u *Uplink) RoundTrip(ctx, headCtx context.Context, request Request) (*Response, error) {
	guarded, done := u.Guard(headCtx, 0)
	defer done()
	if err := u.AwaitStart(guarded); err != nil {
		return nil, err
	}
	if err := u.checkCluster(guarded, &request.Request); err != nil {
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
		go response.bodies.upload(request.Upload)
	}
	err = response.awaitHead(waiting)
	if err == nil && !expected(response.Status, &request.Request) {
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

func (r *Response) awaitHead(ctx context.Context) error {
	frame, err := r.stream.next(ctx)
	if err != nil {
		return err
	}
	if turn, packed := frame.(*protocol.Turn); packed && r.channel != nil {
		return r.takeTurn(turn)
	}
	head, is := frame.(*protocol.Response)
	if !is {
		return fmt.Errorf("the cloud sent %T in place of an answer", frame)
	}
	r.Response = head
	return nil
}

// takeTurn has the whole answer, so the channel is free for the next request at once.
func (r *Response) takeTurn(turn *protocol.Turn) error {
	head, body, err := r.channel.end.Answered(turn)
	if err != nil {
		return err
	}
	s := r.stream
	r.Response, r.whole, r.stream = head, bytes.NewReader(body), nil
	s.divert(nil)
	if turn.Last || head.Status == http.StatusUnauthorized {
		s.closeIdle()
	} else {
		s.uplink.channels.park(r.channel)
	}
	return nil
}

func expected(status int, request *protocol.Request) bool {
	return status >= 200 && status <= 599 || status == http.StatusSwitchingProtocols && request.Upgrade != ""
}

// begin sends a request. If it fails, nothing was sent.
func (u *Uplink) begin(ctx context.Context, request *Request) (*Response, error) {
	state, _ := u.State()
	if err := fit(&request.Request, state); err != nil {
		return nil, err
	}
	window, release := u.takeWindow(&request.Request)
	request.Narrow = window.Size == protocol.NarrowWindow
	response := &Response{release: release}
	frame, err := u.findStream(request, state, response)
	if err != nil {
		release()
		return nil, err
	}
	s := response.stream
	response.bodies = newBodies(ctx, s, window, request.More || request.Upgrade != "")
	// The next connection may be to an older cloud, which would make the request without its body.
	if s.session != state.Session || !s.divert(response.bodies) {
		response.Close()
		return nil, ErrOffline
	}
	s.send(frame, nil)
	return response, nil
}

// findStream gives a response its stream, and returns the frame to send on that.
func (u *Uplink) findStream(request *Request, link State, response *Response) (frame protocol.Encoded, err error) {
	var opening protocol.Frame = &request.Request
	if link.Channels && request.Topic != "" && !request.More && request.Upgrade == "" && channel.Fits(&request.Request) {
		c := u.channels.take(channelKey{credential{request.Token, request.AsNode, request.Kubelet}, request.Topic})
		opening = c.end.Ask(&request.Request)
		response.channel, response.stream = c, c.stream
	}
	if response.stream != nil {
		response.stream.chargeTo(request.Account)
		return protocol.Encode(opening), nil
	}
	response.stream, frame, err = u.add(request.Account, opening)
	if response.channel != nil {
		response.channel.stream = response.stream
	}
	return frame, err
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

func (r *Response) Read(into []byte) (int, error) {
	if r.whole != nil {
		return r.whole.Read(into)
	}
	return r.bodies.down.Read(into)
}

// Trailer returns the answer's trailers, once its body has been read.
func (r *Response) Trailer() map[string][]string { return r.bodies.down.Trailer() }

// Close ends the request.
func (r *Response) Close() {
	if r.stream != nil {
		r.stream.Close()
	}
	r.bodies.close()
	r.release()
}
