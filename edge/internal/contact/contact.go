// Package contact knows whether the apiserver is within the node's reach, since
// when it has not been, and what time it is in the cluster. Both outlast a restart.
package contact

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/metarelay/metarelay/edge/internal/offline"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
)

const (
	entry = "contact"
	// An older cloud does not say whether it reaches the apiserver. After greetingWait it is taken to.
	greetingWait = 2 * time.Second
	lookEvery    = 10 * time.Second
	// The record is stored when an outage begins or ends, when the node's clock is set, and as time passes.
	// Outside an outage that needs little, as the views record when they were current.
	saveEvery, saveInOutageEvery = 24 * time.Hour, time.Hour
	clockSet                     = 30 * time.Second
)

// record is what is stored. Its times are the cluster's.
type record struct {
	// Now is a time that has surely come.
	Now     time.Time `json:"now"`
	Reached time.Time `json:"reached"`
	// Began is zero unless there is an outage.
	Began time.Time `json:"began,omitzero"`
	// Ahead is how far the node's clock is ahead of the cluster's.
	Ahead time.Duration `json:"ahead"`
}

func (r record) supersedes(saved record, age time.Duration) bool {
	switch {
	case !r.Began.Equal(saved.Began) || (r.Ahead-saved.Ahead).Abs() > clockSet:
		return true
	case r.Began.IsZero():
		return age > saveEvery
	}
	return age > saveInOutageEvery
}

// Tracker follows the link.
type Tracker struct {
	// Fixed.
	store  *store.Store
	uplink *uplink.Uplink
	grace  time.Duration
	// The cluster's time was at least floor when the node started.
	floor, started time.Time

	mu             sync.Mutex
	reached, began time.Time
	ahead          time.Duration
	session        uint64
	sessionSince   time.Time
}

// New begins in an outage. lastOnline is when, by its own clock, the node's views were last current.
func New(s *store.Store, u *uplink.Uplink, grace time.Duration, lastOnline time.Time) *Tracker {
	var stored record
	_ = json.Unmarshal(s.Entries(store.Node)[entry], &stored) // without one, the views tell
	t := &Tracker{store: s, uplink: u, grace: grace, floor: stored.Now, started: time.Now(), reached: stored.Reached, began: stored.Began, ahead: stored.Ahead}
	if !t.began.IsZero() {
		return t
	}
	if !lastOnline.IsZero() {
		t.reached = later(t.reached, lastOnline.Add(-t.ahead))
	}
	t.floor = later(t.floor, t.reached)
	t.began = t.reached
	if t.began.IsZero() {
		t.began = t.now()
	}
	return t
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// Now returns the cluster's time, as well as the node knows it.
func (t *Tracker) Now() time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.now()
}

// Sure says that Now is as good as it gets: the cloud has told the time, or is linked and too old to.
func (t *Tracker) Sure() bool {
	link, _ := t.uplink.State()
	_, told := t.uplink.CloudTime()
	return told || link.ToFirstRelease()
}

// now does not correct for a clock that was behind, as that may have been set since.
func (t *Tracker) now() time.Time {
	if now, known := t.uplink.CloudTime(); known {
		return now
	}
	return later(t.surely(), time.Now().Round(0).Add(-max(t.ahead, 0)))
}

// surely is a time that has come, whatever the node's clock says.
func (t *Tracker) surely() time.Time {
	if now, known := t.uplink.CloudTime(); known {
		return now
	}
	return t.floor.Add(time.Since(t.started))
}

// Lost says why there is an outage, or returns nil. A node that has just started is given a moment to connect.
func (t *Tracker) Lost() error {
	link, _ := t.uplink.State()
	switch {
	case link.Online() && link.Cluster == uplink.ClusterDown:
		return uplink.ErrClusterDown
	case !t.uplink.OnlineOrStarting():
		return uplink.ErrOffline
	}
	return nil
}

// IsLost says whether there is an outage.
func (t *Tracker) IsLost() bool { return t.Lost() != nil }

// Await blocks until the apiserver is within reach.
func (t *Tracker) Await(ctx context.Context) error {
	for {
		link, changed := t.uplink.State()
		if link.Reaches() {
			return ctx.Err()
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Outage returns the present, and whether that is in an outage.
func (t *Tracker) Outage() (offline.Outage, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	link := t.observe()
	return offline.Outage{Reached: t.reached, Began: t.began, Now: t.now(), Grace: t.grace}, !link.Reaches()
}

// Answered notes that the apiserver has just answered.
func (t *Tracker) Answered() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.reached, t.began = t.now(), time.Time{}
}

// observe lets an outage go on through a new connection, until the cloud has said that the apiserver is up.
func (t *Tracker) observe() uplink.State {
	link, _ := t.uplink.State()
	now := t.now()
	if link.Session != t.session {
		t.session, t.sessionSince = link.Session, time.Now()
	}
	if _, known := t.uplink.CloudTime(); known {
		t.ahead = time.Now().Round(0).Sub(now)
	}
	switch {
	case link.Reaches() && (link.Cluster == uplink.ClusterUp || time.Since(t.sessionSince) > greetingWait):
		t.reached, t.began = now, time.Time{}
	case link.Reaches() || !t.began.IsZero():
	case link.Online():
		t.reached, t.began = now, now
	default:
		t.reached, t.began = now.Add(-time.Since(link.Heard)), now
	}
	return link
}

func (t *Tracker) record() record {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.observe()
	return record{Now: t.surely(), Reached: t.reached, Began: t.began, Ahead: t.ahead}
}

// Run keeps the stored record current until ctx ends.
func (t *Tracker) Run(ctx context.Context) error {
	saved, savedAt := t.record(), time.Now()
	for {
		_, changed := t.uplink.State()
		if current := t.record(); current.supersedes(saved, time.Since(savedAt)) {
			t.save(current)
			saved, savedAt = current, time.Now()
		}
		select {
		case <-changed:
		case <-time.After(lookEvery):
		case <-ctx.Done():
			t.save(t.record())
			return nil
		}
	}
}

func (t *Tracker) save(r record) {
	text, _ := json.Marshal(r) //nolint:errchkjson // a year out of range stores nothing
	t.store.Save(store.Node, map[string][]byte{entry: text})
}
