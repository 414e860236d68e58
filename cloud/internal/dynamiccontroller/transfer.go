package dynamiccontroller

import (
	"context"
	"errors"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/sites"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// transfer moves one view of one node from state to state, sending only what it lacks.
type transfer struct {
	// Fixed.
	stream   *exchange.Stream
	topology *sites.Topology
	metrics  *metrics
	request  *protocol.Subscribe
	wants    chan *protocol.Want
	accepts  chan struct{}
	polls    chan struct{}

	// What the node holds once it has read all that was sent.
	resource uint64
	position position
	compare  bool
}

func newTransfer(stream *exchange.Stream, request *protocol.Subscribe, topology *sites.Topology, m *metrics) *transfer {
	return &transfer{
		stream: stream, topology: topology, metrics: m, request: request,
		wants: make(chan *protocol.Want, 1), accepts: make(chan struct{}, 1), polls: make(chan struct{}, 1),
		resource: request.Resource, position: positionOf(request), compare: request.Compare,
	}
}

func positionOf(request *protocol.Subscribe) position {
	return position{request.Version, request.Digest, request.Abridged}
}

func (t *transfer) onFrame(f protocol.Frame) {
	switch f := f.(type) {
	case *protocol.Want:
		select {
		case t.wants <- f:
		default:
		}
	case *protocol.Accept:
		signal(t.accepts)
	case *protocol.Poll:
		signal(t.polls)
	}
}

func (t *transfer) form() form {
	if t.request.Metadata {
		return metadataOnly
	}
	return wholeObjects
}

func (t *transfer) describe(resource protocol.Resource) {
	if !t.request.Warnings {
		resource.Warnings = nil
	}
	if sum := resource.Sum(); sum != t.resource {
		t.resource = sum
		t.stream.Send(&resource)
	}
}

var errLarge = errors.New("the scope is too large to be listed for one node")

// sendListed moves the node to the apiserver's present state of a scope, without a handler. That may have up to limit bytes.
func (t *transfer) sendListed(ctx context.Context, from *collection.Collection, scope *selector.Selector, limit int) error {
	resource, err := from.Describe(ctx)
	if err != nil {
		return err
	}
	if _, err := newShape(resource).bind(scope); err != nil {
		return err
	}
	listed := &snapshot{}
	listed.version, err = from.List(ctx, resource, collection.Listing{Within: scope}, func(r *record.Record) error {
		r, err := t.show(ctx, sites.KindOf(from.GVR.GroupResource()), r)
		if err != nil {
			return err
		}
		limit -= r.Size()
		if limit < 0 {
			return errLarge
		}
		if t.request.Metadata {
			r = r.Metadata()
		}
		listed.bodies = append(listed.bodies, body{r.Key, r.Digest, r.Size(), r.JSON})
		return nil
	})
	if err != nil {
		return err
	}
	listed.digest = record.Digest(listed.bodies)
	t.describe(*resource)
	return t.send(listed, nil)
}

// show returns a listed object as the node may see it.
func (t *transfer) show(ctx context.Context, kind sites.Kind, r *record.Record) (*record.Record, error) {
	if kind == sites.Other {
		return r, nil
	}
	shown, confined, err := t.topology.Show(ctx, kind, r.JSON, t.stream.Node)
	if !confined || err != nil {
		return r, err
	}
	return record.Parse(shown)
}

// send moves the node to a snapshot or, if it needs JSON that this lacks, to the later one that complete returns.
func (t *transfer) send(to *snapshot, complete func() (*snapshot, error)) (err error) {
	if to.vague && t.compare {
		if to, err = complete(); err != nil {
			return err
		}
	}
	if t.position.version != 0 && t.position.has(to.digest) && !to.vague {
		t.metrics.byDigest.Inc()
		t.commit(to, nil)
		return nil
	}
	d, err := t.differenceTo(to)
	if err != nil {
		return err
	}
	chunks := newChunker(d.missing)
	large := chunks.left > maxWeighed
	if large {
		if err := t.offer(chunks, to); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(d.missing, lacksJSON) {
		if to, err = complete(); err != nil {
			return err
		}
		d = d.rebase(to)
		chunks = newChunker(d.missing)
	}
	if !large {
		if err := t.offer(chunks, to); err != nil {
			return err
		}
	}
	if err := t.sendChunks(chunks); err != nil {
		return err
	}
	if t.compare {
		t.metrics.byDifference.Inc()
	} else {
		t.metrics.inFull.Inc()
	}
	t.commit(to, d.drop)
	return nil
}

func (t *transfer) commit(to *snapshot, drop protocol.Hashes) {
	commit := &protocol.Commit{Version: to.version, Drop: drop, Lag: to.lag}
	commit.Digest, commit.Same = positionOf(t.request).abridge(to.digest)
	t.stream.Send(commit)
	t.position, t.compare = to.position, len(to.bodies) > 0
}

// difference is what leads a node to a snapshot.
type difference struct {
	to      *snapshot
	missing []body
	drop    protocol.Hashes
}

func (t *transfer) differenceTo(to *snapshot) (difference, error) {
	record.Sort(to.bodies)
	if !t.compare {
		t.stream.Send(&protocol.Snapshot{})
		return difference{to: to, missing: to.bodies}, nil
	}
	t.stream.Send(&protocol.Snapshot{Compare: true, Runs: record.Outline(to.bodies)})
	select {
	case want := <-t.wants:
		missing, drop := record.Missing(to.bodies, want)
		return difference{to, missing, drop}, nil
	case <-t.stream.Context().Done():
		return difference{}, t.stream.Context().Err()
	}
}

// rebase returns what leads the same node to a later snapshot, without asking it again.
func (d difference) rebase(later *snapshot) difference {
	held, drop := hashesOf(d.to.bodies).Difference(hashesOf(d.missing)), sets.New(d.drop...)
	record.Sort(later.bodies)
	missing := slices.DeleteFunc(slices.Clone(later.bodies), func(b body) bool { return held.Has(b.digest.Hash()) })
	return difference{later, missing, drop.Union(held).Difference(hashesOf(later.bodies)).UnsortedList()}
}

func hashesOf(bodies []body) sets.Set[uint64] {
	hashes := make(sets.Set[uint64], len(bodies))
	for _, b := range bodies {
		hashes.Insert(b.digest.Hash())
	}
	return hashes
}

// offer waits for the node to accept what is to come, if that is so much that it wants to be asked.
func (t *transfer) offer(chunks *chunker, of *snapshot) error {
	if from := int(t.request.OfferFrom) << 10; from == 0 || chunks.left < from {
		return nil
	}
	t.stream.Send(chunks.offer(len(of.bodies)))
	return t.await(t.accepts)
}

// sendChunks keeps one chunk in the node's queue while it makes the next.
func (t *transfer) sendChunks(chunks *chunker) error {
	var previous chan struct{}
	for frame := chunks.next(); frame != nil; frame = chunks.next() {
		if previous != nil {
			if err := t.await(previous); err != nil {
				return err
			}
		}
		previous = make(chan struct{})
		t.stream.SendEncoded(frame, previous)
	}
	return nil
}

func (t *transfer) await(signalled <-chan struct{}) error {
	select {
	case <-signalled:
		return nil
	case <-t.stream.Context().Done():
		return t.stream.Context().Err()
	}
}
