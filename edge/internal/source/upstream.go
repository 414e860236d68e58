package source

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/edge/internal/usage"
	"github.com/metarelay/metarelay/internal/limit"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// Forwarded requests may last, as `logs -f` does. They leave streams for views and reviews.
	maxForwards, maxForwardsEach = 1024, 256
	// Watches have places of their own, so that a caller with many can still write.
	maxWatches, maxWatchesEach = 1536, 1024
	maxKubelet                 = 512
	// firstBytes is how much of an answer must have come before the node gives up its own.
	firstBytes = 64 << 10
	// largeEvents is how many events of the apiserver's may be in memory at once, beyond what a watch buffers anyway.
	largeEvents, largeEventsEach = 8, 1
)

// ErrBusy marks the refusal of a request beyond the bound on forwarded ones.
var ErrBusy = errors.New("too many forwarded requests")

type busy struct{ error }

func (b busy) Unwrap() []error { return []error{b.error, ErrBusy} }

// Request is a caller's request for the apiserver.
type Request struct {
	protocol.Request
	// Client is whose limit it counts against.
	Client string
	// Turn, if set, waits until it may go on the link.
	Turn func(context.Context) (done func(), err error)
	// Upload is the body of a request that has More.
	Upload io.Reader
	// Upgrading, if set, is the same request with the caller's wish for another protocol. That is
	// sent only where the answer goes to the caller unread.
	Upgrading *Request

	watch bool
}

// Response is the apiserver's answer. It must be closed.
type Response struct {
	*protocol.Response
	Body  io.Reader
	Close func()
	// Trailer may be called once Body has ended.
	Trailer func() map[string][]string
	// Splice takes the place of Body after status 101. See uplink.Response.Splice.
	Splice func(client uplink.Client)
}

// Upstream asks the apiserver, as the caller.
type Upstream struct {
	uplink   *uplink.Uplink
	views    *catalog.Catalog
	userOf   UserOf
	forwards *limit.Slots
	watches  *limit.Slots
	// kubelet has the kubelet's requests of both kinds, so that no pod can keep the node from saying that it lives.
	kubelet *limit.Slots
	large   *limit.Turns
}

// UserOf names the holder of a credential, as far as the node knows them. It must not wait.
type UserOf func(token string, asNode bool) string

// NewUpstream returns it.
func NewUpstream(u *uplink.Uplink, views *catalog.Catalog, userOf UserOf) *Upstream {
	return &Upstream{
		uplink: u, views: views, userOf: userOf, large: limit.NewTurns(largeEvents, largeEventsEach),
		forwards: limit.NewSlots("forwarded requests under way", maxForwards, "", maxForwardsEach, ""),
		watches:  limit.NewSlots("forwarded watches", maxWatches, "", maxWatchesEach, ""),
		kubelet:  limit.NewSlots("forwarded requests under way", maxKubelet, "", maxKubelet, ""),
	}
}

// Send makes a request, once. It returns a write's answer only when reads through the node will show that write.
// An uplink.SentError means that the request may have had its effect.
func (u *Upstream) Send(ctx context.Context, request *Request) (*Response, error) {
	return u.send(ctx, ctx, request)
}

func (u *Upstream) send(ctx, headCtx context.Context, request *Request) (*Response, error) {
	places := u.forwards
	switch {
	case request.Kubelet:
		places = u.kubelet
	case request.watch:
		places = u.watches
	}
	release, err := places.Take(request.Client)
	if err != nil {
		return nil, busy{err}
	}
	answer, err := u.roundTrip(ctx, headCtx, request)
	if err != nil {
		release()
		return nil, err
	}
	response := &Response{Response: answer.Response, Body: answer, Trailer: answer.Trailer, Splice: answer.Splice, Close: func() { answer.Close(); release() }}
	// The marks must be made even if the caller leaves: it may read on regardless.
	if err := u.views.Written(context.WithoutCancel(ctx), answer.Written, len(request.Body)+int(request.Length)); err != nil {
		response.Close()
		return nil, uplink.SentError{Err: err}
	}
	return response, nil
}

func (u *Upstream) roundTrip(ctx, headCtx context.Context, request *Request) (*uplink.Response, error) {
	if request.Turn != nil {
		done, err := request.Turn(headCtx)
		if err != nil {
			return nil, err
		}
		defer done()
	}
	info := request.info()
	return u.uplink.RoundTrip(ctx, headCtx, uplink.Request{
		Request: request.Request, Upload: request.Upload, Topic: topicOf(request, info),
		Account: usage.Account{Use: useOf(info), Caller: u.userOf(request.Token, request.AsNode)},
	})
}

// Try is Send for a read that the node could answer itself. It fails unless the apiserver begins a sound answer within patience.
func (u *Upstream) Try(ctx context.Context, request *Request, patience time.Duration) (*Response, error) {
	head, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	guarded, done := u.uplink.Guard(ctx, 0)
	response, err := u.send(guarded, head, request)
	if err != nil {
		done()
		return nil, err
	}
	closeStream := response.Close
	response.Close = func() { closeStream(); done() }
	first, err := io.ReadAll(io.LimitReader(response.Body, firstBytes))
	if err == nil && response.Status >= http.StatusInternalServerError {
		err = fmt.Errorf("the apiserver answered %d", response.Status)
	}
	if err != nil {
		response.Close()
		return nil, err
	}
	response.Body = io.MultiReader(bytes.NewReader(first), response.Body)
	return response, nil
}

func answerOf(response *Response, err error) (*Answer, error) {
	if err != nil {
		return nil, err
	}
	return &Answer{Response: response, close: response.Close}, nil
}

// Get implements Source.
func (u *Upstream) Get(ctx context.Context, read *Read) (*Answer, error) {
	return answerOf(u.Send(ctx, read.Request))
}

// List implements Source.
func (u *Upstream) List(ctx context.Context, read *Read) (*Answer, error) { return u.Get(ctx, read) }

// Watch implements Source. Such a watch ends with the link.
func (u *Upstream) Watch(ctx context.Context, read *Read) (*Answer, error) {
	return answerOf(u.Send(ctx, read.Request.asWatch()))
}

// asWatch is the request whose answer can be passed on to a watch's client.
func (r *Request) asWatch() *Request {
	request := *cmp.Or(r.Upgrading, r)
	request.watch = true
	return &request
}
