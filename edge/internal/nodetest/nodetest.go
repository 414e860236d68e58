// Package nodetest gives unit tests a store, and an uplink to a cloud that the test plays.
package nodetest

import (
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// InBubble runs a test on a clock of its own. The protocol keeps its compressors, whose channels must not pass between bubbles.
func InBubble(t *testing.T, test func(*testing.T)) {
	t.Helper()
	large := protocol.Encode(&protocol.Review{Token: strings.Repeat("a", 1<<10)})
	if _, err := protocol.Decode(large, protocol.MaxUpstream); err != nil {
		t.Fatal(err)
	}
	emptyPools()
	defer emptyPools()
	bubble.Test(t, test)
}

// emptyPools takes two collections, as a sync.Pool keeps its items through one.
func emptyPools() {
	runtime.GC()
	runtime.GC()
}

// Store returns an empty store that is closed with the test.
func Store(t *testing.T) *store.Store {
	t.Helper()
	return Open(t, StoreOptions(t))
}

// StoreOptions are those of an empty store with room to spare.
func StoreOptions(t *testing.T) store.Options {
	return store.Options{Path: filepath.Join(t.TempDir(), "test.db"), Budget: 1 << 30, Memory: memory.NewBudget(64 << 20), Committed: func() {}}
}

// Open returns a store that is closed with the test.
func Open(t *testing.T, options store.Options) *store.Store {
	t.Helper()
	options.Registry = prometheus.NewRegistry()
	s, err := store.Open(options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

// Cloud is the far end of an uplink.
type Cloud struct {
	Uplink *uplink.Uplink

	mu      sync.Mutex
	session uint64
	answer  func(protocol.Frame) protocol.Frame
}

// NewCloud returns one that the node has not reached.
func NewCloud() *Cloud {
	c := &Cloud{answer: func(protocol.Frame) protocol.Frame { return nil }}
	c.Uplink = uplink.New(c.receive)
	c.Cut()
	return c
}

// Answer sets what answers each frame. It returns nil for silence.
func (c *Cloud) Answer(answer func(protocol.Frame) protocol.Frame) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.answer = answer
}

func (c *Cloud) receive(m uplink.Outbound) {
	if m.Frame == nil || m.Closes {
		return
	}
	frame, _ := protocol.Decode(m.Frame, protocol.MaxUpstream) // the node has just encoded it
	c.mu.Lock()
	answer := c.answer
	c.mu.Unlock()
	if reply := answer(frame); reply != nil {
		c.Uplink.Handle(uplink.Inbound{Stream: m.Stream, Frame: reply, Taken: func() {}})
	}
}

// Connect begins a connection, without a greeting.
func (c *Cloud) Connect() {
	c.session++
	c.Uplink.Handle(uplink.Inbound{State: &uplink.State{Session: c.session, Heard: time.Now(), Arrived: func(uint64) time.Time { return time.Now() }}})
}

// Greet tells the node of the apiserver, and of a clock that is so far ahead of its own.
func (c *Cloud) Greet(down bool, ahead time.Duration) {
	state := &protocol.ClusterState{Down: down, Time: time.Now().Add(ahead).UnixMilli()}
	c.Uplink.Handle(uplink.Inbound{Stream: protocol.NoticeStream, Frame: state, Taken: func() {}})
}

// Cut ends the connection.
func (c *Cloud) Cut() { c.Uplink.Handle(uplink.Inbound{State: &uplink.State{Heard: time.Now()}}) }
