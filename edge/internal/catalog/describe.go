package catalog

import (
	"cmp"
	"slices"
	"time"
)

// The states of a view, as status and the metrics name them.
const (
	stateLive    = "live"
	stateStale   = "stale"
	stateDormant = "dormant"
)

// Description is a view as `metarelay-edge status` shows it. Its JSON is a public format.
type Description struct {
	// Scope is the API path, with selectors. Metadata says that the view has no bodies.
	Scope    string `json:"scope"`
	Metadata bool   `json:"metadata,omitempty"`
	// State is live, stale or dormant.
	State   string `json:"state"`
	Objects int    `json:"objects"`
	Bytes   int64  `json:"bytes"`
	// CurrentAt is when the view was last known to be current at the apiserver.
	CurrentAt time.Time `json:"currentAt,omitzero"`
	Readers   int       `json:"readers"`
	// Pinned says that the node needs it to boot.
	Pinned bool `json:"pinned,omitempty"`
	// Problem is why it cannot catch up, if the link is not the reason.
	Problem string `json:"problem,omitempty"`
}

// state counts a view that was awake before a restart as stale while it waits for the link.
func (v *view) state() (string, Age) {
	switch age := v.age(); {
	case v.peek().life != awake && !v.record().Awake:
		return stateDormant, age
	case age.Stale:
		return stateStale, age
	default:
		return stateLive, age
	}
}

// Describe returns every view, by scope.
func (c *Catalog) Describe() []Description {
	all := []Description{}
	for _, v := range c.index.all() {
		u, stored := v.peek(), v.record()
		state, age := v.state()
		d := Description{Scope: v.scope.String(), Metadata: v.metadata, State: state, Objects: stored.Objects, Bytes: stored.Bytes, CurrentAt: age.CurrentAt, Readers: u.readers, Pinned: v.pinned()}
		if u.mirror != nil {
			u.problem = u.mirror.Status().Problem
		}
		if u.problem != nil {
			d.Problem = u.problem.Error()
		}
		all = append(all, d)
	}
	slices.SortFunc(all, func(a, b Description) int {
		return cmp.Or(cmp.Compare(a.Scope, b.Scope), cmp.Compare(b.Bytes, a.Bytes))
	})
	return all
}

// Count returns how many views the node can answer from.
func (c *Catalog) Count() int {
	return len(slices.DeleteFunc(c.index.all(), func(v *view) bool { return !v.stored() }))
}
