// Package source answers authorized gets, lists and watches. Local does so from the node's
// views, and Upstream by asking the apiserver as the caller. The Router alone decides which.
package source

import (
	"context"
	"fmt"
	"iter"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Source answers reads.
type Source interface {
	Get(context.Context, *Read) (*Answer, error)
	List(context.Context, *Read) (*Answer, error)
	Watch(context.Context, *Read) (*Answer, error)
}

// Form is how much of each object a client wants.
type Form int

// The forms.
const (
	WholeObjects Form = iota
	Metadata
	Table
)

// Read is a get, list or watch that has been authorized.
type Read struct {
	Scope  *selector.Selector
	Form   Form
	Caller string
	// Only, if not nil, confines a get to an object that lies in one of these scopes.
	Only []*selector.Selector

	// Version is the request's resourceVersion, and 0 for none. Latest says that it has not even "0".
	Version uint64
	Latest  bool
	// Exact says that a list must be of Version, not of that or a later one.
	Exact bool
	// Limit is the size of a page, and Start the key at which a later page begins, without the namespace if the scope has one.
	Limit int64
	Start string
	// Initial says that a watch begins with the present state.
	Initial, Bookmarks bool

	// Request is the read as the apiserver would get it.
	Request *Request

	// atLeast is a version that the cloud has confirmed for it.
	atLeast uint64
	// held says that a view has served an earlier part of the watch.
	held bool
}

// Answer has a Response, Objects or Events. It must be closed.
type Answer struct {
	// Response is the apiserver's own.
	Response *Response

	Resource *protocol.Resource
	Age      catalog.Age
	// Confirmed says that the apiserver had nothing newer when the read began.
	Confirmed bool

	Objects *Objects
	// Events sends a watch's events until ctx ends. Any other error is for the client to hear.
	Events func(ctx context.Context, to Sink) error

	// first returns what a watch begins with, until that is sent.
	first func() *Objects
	// state sends what a watch begins with, and returns the version that it goes on from.
	state func(to Sink) (uint64, error)
	// covers is set in place of Events if the view's log does not reach back to a watch's version. It says whether it does to another.
	covers func(version uint64) bool
	// reader is nil unless a view answers.
	reader *catalog.Reader
	close  func()
}

// Close frees what the answer holds.
func (a *Answer) Close() {
	if a.close != nil {
		a.close()
	}
}

// OnClose has Close free something more.
func (a *Answer) OnClose(free func()) {
	before := Answer{close: a.close}
	a.close = func() {
		before.Close()
		free()
	}
}

// Objects is the answer to a list, or with at most one of them to a get.
type Objects struct {
	Version uint64
	// Single marks the answer to a get.
	Single bool
	// Count and Bytes are those of All, which may be gone through more than once.
	Count int
	Bytes int64
	All   iter.Seq2[Item, error]
	// Next is the Start of the next page, if there is one. Remaining counts what follows, if the scope has no selector.
	Next      string
	Remaining int64

	// unpaged is set for a first page that has a next. It returns all pages of the same state as one.
	unpaged func() (*Objects, error)
}

// Event is one event of a watch. A bookmark has no item.
type Event struct {
	Type    watch.EventType
	Item    Item
	Version uint64
	// EndsState marks the bookmark after a watch's first state.
	EndsState bool
	// Table, if set, is the event's object as the apiserver rendered it.
	Table []byte
}

// Sink is a watch's client.
type Sink interface {
	Send(Event) error
	Flush() error
}

// Unserved is a source's word that another should answer.
type Unserved struct {
	// Otherwise is the error for the client if no other can.
	Otherwise error
	// Resource is nil if it is not known.
	Resource *protocol.Resource

	// outruns says that the node has an older state, which it must not give once the client has had a newer one.
	outruns bool
}

func (e *Unserved) Error() string { return e.Otherwise.Error() }
func (e *Unserved) Unwrap() error { return e.Otherwise }

// moved ends one part of a watch, which goes on elsewhere from a version.
type moved struct {
	version uint64
	// upstream says that no view has what comes next.
	upstream bool
	// wait is how long the apiserver has asked not to be asked again.
	wait time.Duration
}

func (m *moved) Error() string { return fmt.Sprintf("the watch goes on elsewhere from %d", m.version) }
