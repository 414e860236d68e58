package uplink

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/metarelay/metarelay/internal/flow"
)

// halfOpenTime is how long a client's bytes may still flow when no more flow to it.
const halfOpenTime = 2 * time.Minute

// Client is a caller's upgraded connection. Close must not wait for the caller.
type Client interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Splice joins a client to the apiserver after status 101. It closes the client, and returns, when both
// directions have ended, or the request's context or the link has. Either end may stall for as long as it likes.
func (r *Response) Splice(client Client) {
	b := r.bodies
	context.AfterFunc(b.ctx, func() { _ = client.Close() }) // nobody is left to tell
	var upload sync.WaitGroup
	defer upload.Wait()
	defer b.cancel(nil)
	upload.Go(func() { b.upload(flow.UntilClosed(client)) })

	// A client that takes no more may still have bytes on their way up, so no failure here ends that direction.
	if _, err := io.Copy(client, b.down); err == nil && client.CloseWrite() != nil {
		return
	}
	select {
	case <-b.up.Closed():
	case <-b.ctx.Done():
	case <-time.After(halfOpenTime):
	}
}
