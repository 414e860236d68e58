package simnode

import (
	"context"
	"sync"

	"github.com/metarelay/metarelay/internal/resume"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// View counts what a subscription brings. It remembers the position of its last
// Live, so that it can be subscribed again on another connection.
type View struct {
	Scope protocol.Scope
	Grant []byte
	// Patient has it wait through the cloud's troubles, as an edge does.
	Patient bool

	mu       sync.Mutex
	live     protocol.Live
	resource uint64
	changes  int
	refusal  error
}

// Subscribe waits until the view is live.
func (n *Node) Subscribe(ctx context.Context, v *View) error {
	settled := make(chan error, 1)
	n.Open(protocol.Encode(v.request()), v.handler(settled))
	return n.await(ctx, settled)
}

// Resume opens views and holds in one frame, as an edge does on each connection, and waits until the views are live.
func (n *Node) Resume(ctx context.Context, views []*View, holds []*protocol.Hold) error {
	var openings []resume.Opening
	settled := make(chan error, len(views))
	for _, v := range views {
		openings = append(openings, resume.Opening{Stream: n.add(v.handler(settled)), Frame: v.request()})
	}
	ignore := func(uint64, protocol.Encoded) {}
	for _, hold := range holds {
		openings = append(openings, resume.Opening{Stream: n.add(ignore), Frame: hold})
	}
	n.Open(protocol.Encode(resume.Pack(openings)), ignore)
	for range views {
		if err := n.await(ctx, settled); err != nil {
			return err
		}
	}
	return nil
}

func (v *View) request() *protocol.Subscribe {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.refusal = nil
	return &protocol.Subscribe{Scope: v.Scope, Grant: v.Grant, Version: v.live.Version, Digest: v.live.Digest, Resource: v.resource, Patient: v.Patient}
}

// handler tells once that the view is live, or why not.
func (v *View) handler(settled chan<- error) func(uint64, protocol.Encoded) {
	var told bool
	return func(_ uint64, encoded protocol.Encoded) {
		if settles, err := v.take(encoded); settles && !told {
			told = true
			settled <- err
		}
	}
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
		if f.Same {
			f.Digest = v.live.Digest
		}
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
