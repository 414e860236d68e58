// Package promise checks what clients saw of one collection against the apiserver's own
// account of it. It has one checker for each promise in docs/guarantees.md that faults can break.
package promise

import (
	"net/http"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/test/internal/api"
)

// History is one run. Times count from its start, and no two are equal, so they also order what happened.
type History struct {
	Nodes map[string]Settings
	// Truth is every event of the collection, from when it was empty.
	Truth  []Change
	Faults []Fault
	// Reads and Writes are in the order of their ends.
	Reads    []Read
	Writes   []Write
	Sessions []*Session
	Calms    []Calm
	// Shelters are calms of one node, while faults were aimed at the others.
	Shelters []Shelter
	Samples  []Sample
	Bills    []Bill
}

// Settings are those of a node's flags that change what it promises.
type Settings struct {
	ViewIdleTime, ResyncPeriod              time.Duration
	DiskBudget, MemoryBudget, RefreshBudget int64
	ConsistentReads                         bool
}

// Span is from the start of something to its end.
type Span struct{ Start, End time.Duration }

func (s Span) length() time.Duration    { return s.End - s.Start }
func (s Span) contains(other Span) bool { return s.Start <= other.Start && other.End <= s.End }
func (s Span) overlaps(other Span) bool { return s.Start <= other.End && other.Start <= s.End }
func instant(at time.Duration) Span     { return Span{at, at} }

// Change is an event at the apiserver, which happened at some time in its span.
type Change struct {
	api.Event
	Span
}

// Effect is what a fault is sure to do to its node throughout its span.
type Effect int

// The effects.
const (
	Disturbs Effect = iota
	Kills
	CutsLink
)

// Fault is one injected fault. Node is empty for one of the cloud or the cluster.
type Fault struct {
	Name, Node string
	Effect     Effect
	Span
}

// Scope is a pair of selectors.
type Scope struct{ Labels, Fields string }

// Form is how much of each object a client asks for.
type Form int

// The forms. A table's rows carry the metadata.
const (
	Full Form = iota
	Metadata
	Table
)

// Query is what a client asked for, of which node.
type Query struct {
	Node string
	Scope
	Form Form
	// Name is set for a get, Limit for a list in pages, and Streamed for a list that begins a watch.
	Name     string
	Limit    int
	Streamed bool
}

// Get returns the query for one object.
func Get(node, name string) Query {
	return Query{Node: node, Name: name, Scope: Scope{Fields: "metadata.name=" + name}}
}

// Read is one get, or one list with all its pages.
type Read struct {
	Query
	Span
	// Code is that of the last request, and 0 if no whole answer came. Problem is the text of a failure.
	Code    int
	Problem string
	// Pages counts the requests. Unfinished says that the client did not ask for the rest.
	Pages      int
	Unfinished bool
	// Version is 0 for a get.
	Version uint64
	Objects State
	Bytes   int
	// Forwarded and Warning are of the first request.
	Forwarded bool
	Warning   string
}

// Answered says whether the client learned the state of all that it asked for.
func (r Read) Answered() bool {
	return !r.Unfinished && (r.Code == http.StatusOK || r.Code == http.StatusNotFound && r.Name != "")
}

// Write is one write. Node is empty if it went straight to the apiserver.
type Write struct {
	Node, Method string
	Span
	Code int
	// Name, UID and Version are the object's. The answer to a deletion has no version.
	Name, UID string
	Version   uint64
}

// Acknowledged says whether the client was told of a success.
func (w Write) Acknowledged() bool { return w.Code/100 == 2 }

// Session is an informer's list, and the watches that continue it until it has to list again.
type Session struct {
	List      Read
	Bookmarks bool
	Watches   []*Watch
}

// Watch is one connection. It starts from the last event before it, or else from the list.
type Watch struct {
	Span
	From      uint64
	Code      int
	Forwarded bool
	Events    []Event
	// Left says that the client hung up.
	Left bool
}

// Event is one line of a watch.
type Event struct {
	Type watch.EventType
	Object
	At    time.Duration
	Bytes int
	// Code and Problem are those of an error.
	Code    int
	Problem string
}

// IsChange is false for bookmarks and errors.
func (e Event) IsChange() bool { return e.Type != watch.Bookmark && e.Type != watch.Error }

// Calm is a time without faults. The relay was left to catch up with From before its start, and with To before its end.
type Calm struct {
	Span
	From, To uint64
}

// Shelter is a calm of one node.
type Shelter struct {
	Node string
	Calm
}

// Sample is one look at a node's metrics.
type Sample struct {
	Node string
	Span
	ViewBytes, MemoryBytes int64
	Lag                    time.Duration
}

// Bill is what crossed a node's link in a time without faults or writes of its own.
type Bill struct {
	Node string
	Span
	Bytes int64
}

// killed says whether a node may have been dead at some time in a span.
func (h *History) killed(node string, s Span) bool {
	return slices.ContainsFunc(h.Faults, func(f Fault) bool { return f.Effect == Kills && f.overlaps(s) && f.Node == node })
}

// calm says whether all of a span lies in one calm.
func (h *History) calm(s Span) bool {
	return slices.ContainsFunc(h.Calms, func(c Calm) bool { return c.contains(s) })
}
