package view

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/store"
)

const (
	// markEvery is how often the positions of quiet views are committed, all in one transaction.
	markEvery = 10 * time.Minute
	// checkTimeout bounds the check of one dormant view, so that it does not hold up the others.
	checkTimeout = 10 * time.Minute
)

func (m *Manager) tidySoon() {
	select {
	case m.untidy <- struct{}{}:
	default:
	}
}

func (m *Manager) keepHouse(ctx context.Context) {
	marking := time.NewTicker(markEvery)
	defer marking.Stop()
	m.tidySoon()
	for {
		select {
		case <-ctx.Done():
			return
		case <-marking.C:
			_ = m.mark(nil) // the store's health reports it
		case <-m.untidy:
			m.dropUnreadable()
			_ = m.reserve(nil, 0) // nothing is asked for, so nothing is refused
		case <-m.grants.Shrunk():
			m.dropUnreadable()
		case <-m.store.Emptied():
			m.mu.Lock()
			for v := range m.all() {
				v.checkAt = time.Time{}
			}
			m.mu.Unlock()
		}
	}
}

// mark commits what has changed about some views, or all, besides their objects.
func (m *Manager) mark(views []*view) error {
	m.mu.Lock()
	if views == nil {
		views = slices.Collect(m.all())
	}
	var remarks []store.Remark
	var marked []*view
	for _, v := range views {
		if !v.ready() || !v.unmarked && !v.live {
			continue
		}
		r := store.Remark{ID: v.stored.ID, From: v.stored.Version, Marks: v.stored.Marks}
		r.Version, r.Awake = max(r.Version, v.heard), v.follower != nil && !v.follower.onlyCheck
		r.CurrentAt, _ = v.currency()
		remarks, marked, v.unmarked = append(remarks, r), append(marked, v), false
	}
	m.mu.Unlock()
	if len(remarks) == 0 {
		return nil
	}
	err := m.store.Remark(remarks)
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, v := range marked {
		if err != nil {
			v.unmarked = true
		} else if v.stored.Version == remarks[i].From && v.content != nil && v.live {
			v.stored.Version = remarks[i].Version
			v.content.publish(nil, nil, v.stored.Version)
		}
	}
	return err
}

// dropUnreadable takes the views that nobody may read any more off the disk.
func (m *Manager) dropUnreadable() {
	m.mu.Lock()
	revoked := m.grants.Revoked()
	var unreadable []*view
	for v := range m.all() {
		if v.ready() && (v.orphaned > 1 || revoked.Has(v.selector.GVR())) && !m.grants.Touches(v.selector) {
			klog.InfoS("Removing a view that nobody on this node may read any more", "scope", v.selector.String())
			unreadable = append(unreadable, v)
		}
	}
	ids := m.removeAll(unreadable)
	for _, v := range unreadable {
		m.replaceHeld(v)
	}
	m.mu.Unlock()
	if len(ids) > 0 {
		m.store.Drop(ids...)
	}
}

// replaceHeld gives a held view that was removed an empty successor.
func (m *Manager) replaceHeld(v *view) {
	if v.held {
		successor := m.obtain(v.selector)
		successor.held = true
		successor.wake(false)
	}
}

func (m *Manager) nextCheck() time.Time {
	return time.Now().Add(m.options.ResyncPeriod + rand.N(m.options.ResyncPeriod)) //nolint:gosec // jitter
}

// resync compares each view with the disk and the cloud when its time has come.
func (m *Manager) resync(ctx context.Context) {
	for m.uplink.AwaitOnline(ctx) == nil {
		m.mu.Lock()
		for _, v := range slices.Collect(m.all()) {
			if time.Now().After(v.checkAt) && v.ready() && !v.removed && m.uplink.Online() && ctx.Err() == nil {
				m.check(ctx, v)
			}
		}
		m.mu.Unlock()
		sleep(ctx, min(m.options.ResyncPeriod/10, 2*time.Second), nil)
	}
}

func (m *Manager) check(ctx context.Context, v *view) {
	urgent := v.checkAt.IsZero()
	v.checkAt = m.nextCheck()
	if v.follower != nil {
		m.metrics.checks.Inc()
		v.follower.verify = true
		v.poke()
		return
	}
	// Its rights may have lapsed without being taken away. Its readers get until the next check to renew them.
	if v.orphaned++; m.grants.Touches(v.selector) {
		v.orphaned = 0
	} else {
		m.tidySoon()
	}
	// A view inside a fresher one is never read.
	if !urgent && m.freshest(Query{Scope: v.selector}) != v || m.grants.For(v.selector) == nil {
		return
	}
	m.metrics.checks.Inc()
	v.wake(true)
	f := v.follower
	limited, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	if v.await(limited, func() bool { return f == nil || v.follower != f || !f.onlyCheck }) != nil {
		v.sleep()
	}
}
