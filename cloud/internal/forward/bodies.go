package forward

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/flow"
	"github.com/metarelay/metarelay/internal/limit"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxUploads bounds the streamed bodies and upgraded connections of a replica, and maxUploadsEach those of a node.
	maxUploads, maxUploadsEach = 16384, 1024
	// Each has a narrow window. These bound by how much all of them grow, and a node's.
	// So all of a node's windows together stay below the backlog at which it would give up its link.
	uploadWindows, uploadWindowsEach = 128 << 20, 6 << 20
	// continueWait is how long a body waits for a "100 Continue" that a server on the way may never send.
	continueWait = time.Second
)

// uploads bounds what nodes send in Body frames.
type uploads struct {
	slots   *limit.Slots
	windows *flow.Budget
}

func newUploads() *uploads {
	return &uploads{slots: limit.NewSlots("uploads", maxUploads, "", maxUploadsEach, ""), windows: flow.NewBudget(uploadWindows, uploadWindowsEach)}
}

// bodies are the two directions of a request's stream.
type bodies struct {
	down *flow.Sender
	// up is nil if the node has sent all in the Request.
	up      *flow.Receiver
	release func()
}

// attach takes a stream's further frames. The node sends none before it has had a Body or a Credit.
func (u *uploads) attach(s *exchange.Stream, asked *protocol.Request) (b *bodies, refusal *apierrors.StatusError) {
	window := protocol.BodyWindow
	if asked.Narrow {
		window = protocol.NarrowWindow
	}
	b = &bodies{down: flow.NewSender(s.SendEncoded, window)}
	if asked.More || asked.Upgrade != "" {
		release, err := u.slots.Take(s.Node)
		if err != nil {
			return nil, apierrors.NewTooManyRequests(fmt.Sprintf(
				"metarelay-cloud takes %d upgraded connections and streamed bodies from a node, and %d from all", maxUploadsEach, maxUploads), 1)
		}
		b.release = release
		grant := func(credit *protocol.Credit) { s.Send(credit) }
		b.up = flow.NewReceiver(s.Context(), flow.Window{Size: protocol.NarrowWindow, Budget: u.windows, Client: s.Node}, grant)
	}
	s.OnFrame(b.take)
	return b, nil
}

func (b *bodies) take(frame protocol.Frame) {
	switch frame := frame.(type) {
	case *protocol.Credit:
		b.down.Grant(frame)
	case *protocol.Body:
		if b.up != nil {
			b.up.Put(frame)
		}
	}
}

func (b *bodies) close() {
	if b.up != nil {
		_ = b.up.Close() // it cannot fail
		b.release()
	}
}

// withUpload returns the request with a body that is still on its way. length is 0 if it is not known.
func withUpload(outgoing *http.Request, body io.ReadCloser, length int64) *http.Request {
	if outgoing.Header.Get("Expect") != "" {
		awaited := &awaitedBody{ReadCloser: body, due: make(chan struct{})}
		awaited.proceed = sync.OnceFunc(func() { close(awaited.due) })
		time.AfterFunc(continueWait, awaited.proceed)
		outgoing = outgoing.WithContext(httptrace.WithClientTrace(outgoing.Context(), &httptrace.ClientTrace{Got100Continue: awaited.proceed}))
		body = awaited
	}
	outgoing.Body, outgoing.GetBody, outgoing.ContentLength = body, nil, length
	if length == 0 {
		outgoing.ContentLength = -1
	}
	return outgoing
}

// awaitedBody is not read, and so not asked of the caller, until the apiserver wants it. client-go's transports do not wait for that.
type awaitedBody struct {
	io.ReadCloser
	due     chan struct{}
	proceed func()
}

func (a *awaitedBody) Read(into []byte) (int, error) {
	<-a.due
	return a.ReadCloser.Read(into)
}

func (a *awaitedBody) Close() error {
	defer a.proceed()
	return a.ReadCloser.Close()
}
