package informer

import (
	"time"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Kind says what a step is. A history is Described, Listed..., Synced, then any of the others, and last End. Paused may come before Synced too.
type Kind int

// The kinds, with the fields that each has.
const (
	// Described has the Resource.
	Described Kind = iota
	// Listed has a Record of the first state.
	Listed
	// Synced has that state's Version, and the time At which the list began.
	Synced
	// Changed and Deleted have the Record and its Version, and the time At which they were read.
	Changed
	Deleted
	// Bookmark has a Version.
	Bookmark
	// Current says that up to At the apiserver had nothing more to send.
	Current
	// Paused says that no events come for now, and Err why. The next Current ends the pause.
	Paused
	// End has the Err.
	End
)

// Step is one thing that happened to a resource.
type Step struct {
	Kind     Kind
	Resource *protocol.Resource
	Record   *record.Record
	Version  uint64
	At       time.Time
	Err      error

	// number is the step's place in the true order, from 1.
	number uint64
}
