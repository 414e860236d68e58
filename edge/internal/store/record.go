package store

import (
	"slices"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// maxMissed bounds a view's list of missed writes. Beyond it, all of the view counts as behind.
const maxMissed = 16

// Record is what is stored about a view, besides its members.
type Record struct {
	Content
	Marks
	// Stamp is new each time that the record is stored. The journal's entries name the one that they follow.
	Stamp uint64 `json:"stamp,omitempty"`
}

// Content changes only in a commit.
type Content struct {
	Scope protocol.Scope `json:"scope"`
	// Metadata says that the view holds its objects' metadata alone.
	Metadata bool               `json:"metadata,omitempty"`
	Resource *protocol.Resource `json:"resource"`
	// Version is the view's position, and 0 before its first commit.
	Version uint64          `json:"version"`
	Digest  protocol.Digest `json:"digest"`
	Objects int             `json:"objects"`
	Bytes   int64           `json:"bytes"`
	// Index is the Memory of the objects together.
	Index int64 `json:"index,omitempty"`
	Quiet
	// Epoch counts the restores of the cluster that the node had seen when the view was last current.
	// Versions compare only within one. Rewound is the version that the view had before its last.
	Epoch   uint64 `json:"epoch,omitempty"`
	Rewound uint64 `json:"rewound,omitempty"`
}

// Quiet is the end of a view's history, in which it has not changed. A watch can resume there after a restart.
type Quiet struct {
	Since uint64 `json:"since"`
	// Gaps are spans of which only the two ends are known. Objects may have come and gone inside them.
	Gaps []Gap `json:"gaps,omitempty"`
}

// Covers says whether all that followed a version is known.
func (q Quiet) Covers(version uint64) bool {
	return q.Since <= version && !slices.ContainsFunc(q.Gaps, func(g Gap) bool { return g.From < version && version < g.To })
}

// Gap is the versions between From and To.
type Gap struct {
	From uint64 `json:"from"`
	To   uint64 `json:"to"`
}

// Marks can change while the content does not.
type Marks struct {
	// CurrentAt is when the view was last known to be current at the apiserver, and UsedAt when it was last read.
	CurrentAt time.Time `json:"currentAt"`
	UsedAt    time.Time `json:"usedAt"`
	// RemovedAt is when the cloud's last event of a removal came. On a busy link that is after CurrentAt.
	RemovedAt time.Time `json:"removedAt,omitzero"`
	Awake     bool      `json:"awake,omitempty"`
	// Waker is the caller who woke it last, and so answers for its bytes on the link.
	Waker string `json:"waker,omitempty"`
	// Pinned says that a caller has read it without whom the node cannot boot.
	Pinned bool `json:"pinned,omitempty"`
	// Missed are the parts of the view in which the node has acknowledged or answered something newer.
	Missed []protocol.Written `json:"missed,omitempty"`
	// Floor is a version that the next catch-up must reach, though the view may answer until then.
	Floor uint64 `json:"floor,omitempty"`
	// Heard is a version up to which the content has not changed. Saving the marks makes it the position, unless a write is missed even then.
	Heard uint64 `json:"-"`
}

// Needs is the version at which nothing is missed any more.
func (m *Marks) Needs() (version uint64) {
	for _, w := range m.Missed {
		version = max(version, w.Version)
	}
	return version
}

// miss says whether that adds a part.
func (r *Record) miss(w protocol.Written) bool {
	if w.Version <= r.Version {
		return false
	}
	i := slices.IndexFunc(r.Missed, func(old protocol.Written) bool { return old.Scope == w.Scope || old.Scope == r.Scope })
	switch {
	case i >= 0:
		r.Missed = slices.Clone(r.Missed)
		r.Missed[i].Version = max(r.Missed[i].Version, w.Version)
	case len(r.Missed) < maxMissed:
		r.Missed = append(slices.Clip(r.Missed), w)
	default:
		r.Missed = []protocol.Written{{Scope: r.Scope, Version: max(r.Needs(), w.Version)}}
	}
	return i < 0
}

// reach moves the position, and forgets the writes that it includes.
func (r *Record) reach(version uint64) {
	r.Version = version
	r.Missed = slices.DeleteFunc(slices.Clone(r.Missed), func(w protocol.Written) bool { return w.Version <= version })
}
