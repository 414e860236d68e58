package mirror

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

var errCut = errors.New("the link is cut")

// script is a stream whose frames the test writes.
type script struct {
	request *protocol.Subscribe
	ready   chan struct{}

	mu          sync.Mutex
	queue, sent []protocol.Frame
	end         error
	closed      bool
}

func (s *script) Ready() <-chan struct{} { return s.ready }
func (s *script) Settled()               {}
func (s *script) CurrentAt() time.Time   { return time.Now() }
func (s *script) Bytes() int64           { return 0 }
func (s *script) Close()                 { s.closed = true }
func (s *script) Send(f protocol.Frame)  { s.sent = append(s.sent, f) }

func (s *script) TryNext() (protocol.Frame, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.queue) == 0 {
		return nil, s.end
	}
	next := s.queue[0]
	s.queue = s.queue[1:]
	return next, nil
}

// rig is a mirror's Upstream and Keeper. The test looks at it only while the mirror is idle.
type rig struct {
	*Mirror
	t       *testing.T
	options store.Options
	store   *store.Store
	stream  atomic.Pointer[script]

	allowance         atomic.Int64
	restores, repairs uint64
	// shown is the version that readers had at the end of each transaction.
	shown []uint64
}

func withMirror(t *testing.T, test func(*testing.T, *rig)) {
	bubble.Test(t, func(t *testing.T) {
		r := &rig{t: t, options: nodetest.StoreOptions(t)}
		r.allowance.Store(math.MaxInt64)
		r.options.Budget = 1 << 20
		r.options.Committed = func() {
			if s := r.replica.Loaded(); s != nil {
				r.shown = append(r.shown, s.Version)
			}
		}
		r.store = nodetest.Open(t, r.options)
		scope := nodetest.Scope("")
		r.Mirror = New(NewReplica(NewShared(r.store.Bodies, r.options.Memory), scope, r.store.Views.New(scope.Scope(), false)), true)
		go r.Run(t.Context(), r, r)
		synctest.Wait()
		test(t, r)
		r.Stop()
		synctest.Wait()
		r.replica.Unload()
		if m := r.options.Memory; m.Indexes.Used() != 0 || m.Logs.Used() != 0 || r.store.Views.Free()+r.store.Views.Used() != r.options.Budget {
			t.Errorf("the mirror leaves %d bytes of index and %d of log counted, or room reserved", m.Indexes.Used(), m.Logs.Used())
		}
	})
}

func (r *rig) Available() (bool, <-chan struct{}) { return true, nil }
func (r *rig) FreeDisk(int64) bool                { return false }
func (r *rig) FreeMemory(int64) bool              { return false }
func (r *rig) Whole() *Seed                       { return nil }
func (r *rig) Parts() *Seed                       { return nil }
func (r *rig) TakeTurn() Turn                     { return Turn{Come: always, End: func() {}} }
func (r *rig) Floor() uint64                      { return 0 }
func (r *rig) Allowance(uint64) int64             { return r.allowance.Load() }
func (r *rig) FreeDiskSpace() int64               { return r.store.Views.Free() }
func (r *rig) Epoch() uint64                      { return r.restores }
func (r *rig) Restored()                          { r.restores++ }
func (r *rig) Repaired()                          { r.repairs++ }
func (r *rig) Changed(*Status)                    {}

func (r *rig) Subscribe(_ context.Context, request *protocol.Subscribe) (Stream, error) {
	r.stream.Store(&script{request: request, ready: make(chan struct{}, 1)})
	return r.stream.Load(), nil
}

func (r *rig) Explain(err error) Input {
	if errors.Is(err, errCut) {
		return Input{Kind: Interrupted}
	}
	return Input{Kind: Failed, Err: err}
}

// send returns when the mirror has dealt with the frames, which come all at once.
func (r *rig) send(frames ...protocol.Frame) { r.deliver(frames, nil) }

func (r *rig) deliver(frames []protocol.Frame, end error) {
	s := r.stream.Load()
	s.mu.Lock()
	s.queue, s.end = append(s.queue, frames...), end
	s.mu.Unlock()
	s.ready <- struct{}{}
	synctest.Wait()
}

// next returns the request of the stream that follows one that has ended.
func (r *rig) next() *protocol.Subscribe {
	r.t.Helper()
	synctest.Wait()
	if !r.stream.Load().closed {
		r.t.Fatal("the stream goes on")
	}
	r.Await(r.t.Context(), func(s *Status) bool { return s.Phase == Subscribed })
	synctest.Wait()
	return r.stream.Load().request
}

func (r *rig) cut() *protocol.Subscribe {
	r.deliver(nil, errCut)
	return r.next()
}

func chunk(pods ...*record.Record) *protocol.Chunk {
	c := &protocol.Chunk{}
	for _, pod := range pods {
		c.Objects = append(c.Objects, pod.JSON)
	}
	return c
}

// catchUp plays the cloud, and returns how many of the pods had to travel.
func (r *rig) catchUp(version uint64, pods ...*record.Record) int {
	r.t.Helper()
	s := r.stream.Load()
	r.send(nodetest.Pods, &protocol.Snapshot{Compare: s.request.Compare, Runs: record.Outline(pods)})
	missing, drop := pods, protocol.Hashes(nil)
	for _, frame := range s.sent {
		if want, ok := frame.(*protocol.Want); ok {
			missing, drop = record.Missing(pods, want)
		}
	}
	r.send(chunk(missing...), &protocol.Commit{Version: version, Digest: record.Digest(pods), Drop: drop}, &protocol.Live{Version: version, Digest: record.Digest(pods)})
	r.holds(version, pods...)
	return len(missing)
}

// holds checks the view in memory and on disk.
func (r *rig) holds(version uint64, pods ...*record.Record) {
	r.t.Helper()
	s, stored := r.replica.Loaded(), r.replica.Disk.Record()
	if s == nil || s.Version != version || stored.Version != version || s.Digest != record.Digest(pods) || stored.Digest != s.Digest {
		r.t.Fatalf("want %d pods at %d. The disk has %+v, and the mirror is %+v", len(pods), version, stored.Content, r.Status().State)
	}
	err := r.replica.Disk.Members(func(o *store.Object) error {
		if !r.store.Bodies.OnDisk(o) {
			return store.ErrGone
		}
		return nil
	})
	if err != nil {
		r.t.Fatal(err)
	}
}

// watch returns what spells the events since its last call, or else the watch's end.
func (r *rig) watch() func() string {
	cursor := r.replica.Loaded().Follow()
	return func() (text string) {
		_, err := cursor.Drain(&snapshot.Watcher{Announce: func(snapshot.Told) {}, Send: func(e snapshot.Event) error {
			text += fmt.Sprintf("%s %s@%d, ", e.Type, e.Object.Key, e.Version)
			return nil
		}})
		if err != nil {
			return err.Error()
		}
		return text
	}
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
