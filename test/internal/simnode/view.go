package simnode

import (
	"context"
	"sync"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// View counts what a subscription brings. It remembers the position of its last
// Live, so that it can be subscribed again on another connection.
type View struct {
	Scope protocol.Scope
	Grant []byte

	mu       sync.Mutex
	live     protocol.Live
	resource uint64
	changes  int
	refusal  error
}

// Subscribe waits until the view is live.
func (n *Node) Subscribe(ctx context.Context, v *View) error {
	v.mu.Lock()
	request := &protocol.Subscribe{Scope: v.Scope, Grant: v.Grant, Version: v.live.Version, Digest: v.live.Digest, Resource: v.resource}
	v.refusal = nil
	v.mu.Unlock()
	settled := make(chan error, 1)
	n.Open(protocol.Encode(request), func(_ uint64, encoded protocol.Encoded) {
		if settles, err := v.take(encoded); settles {
			select {
			case settled <- err:
			default:
			}
		}
	})
	return n.await(ctx, settled)
}

var chunkTag = protocol.Encode(&protocol.Chunk{})[0]

func (v *View) take(encoded protocol.Encoded) (settles bool, err error) {
	// Unpacking snapshots would cost a simulation more than it costs the cloud to send them.
	const compressed = 0x80
	if encoded[0]&^compressed == chunkTag {
		return false, nil
	}
	frame, err := protocol.Decode(encoded, protocol.MaxDownstream)
	v.mu.Lock()
	defer v.mu.Unlock()
	switch f := frame.(type) {
	case *protocol.Resource:
		v.resource = f.Sum()
	case *protocol.Put, *protocol.Patch, *protocol.Remove:
		v.changes++
	case *protocol.Live:
		v.live = *f
		return true, nil
	case *protocol.Refusal:
		v.refusal = f
		return true, f
	}
	return err != nil, err
}

// Changes counts the events so far.
func (v *View) Changes() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.changes
}

// Refusal returns why the cloud ended the view, if it has.
func (v *View) Refusal() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.refusal
}
