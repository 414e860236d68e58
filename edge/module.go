package edge

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/metarelay/metarelay/internal/post"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// ErrNotConnected means that a message was not sent, as the node has no link.
var ErrNotConnected = post.ErrNotConnected

// Module is a receiver of messages that a host adds to the node.
type Module struct {
	// Name is what controllers in the cloud address their messages to.
	Name string
	// Handle gets the messages one at a time and in order. It must return when its context ends.
	Handle func(ctx context.Context, relay *Relay, content []byte)
}

// Send sends up to 1 MiB to a controller in the cloud, and returns nil when the cloud
// has taken it. Messages reach one replica's controller in the order in which Send
// returned nil. Nothing is kept while the link is down, and nothing is sent twice.
func (r *Relay) Send(ctx context.Context, controller string, content []byte) error {
	return r.hub.Send(ctx, controller, content)
}

func checkModules(modules []Module) (err error) {
	for i, m := range modules {
		err = errors.Join(err, protocol.CheckModuleName(m.Name))
		if m.Handle == nil || slices.ContainsFunc(modules[:i], func(other Module) bool { return other.Name == m.Name }) {
			err = errors.Join(err, fmt.Errorf("module %q needs a Handle, and a name of its own", m.Name))
		}
	}
	return err
}
