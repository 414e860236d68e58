package snapshot

import "sync/atomic"

// line is a series of snapshots that cursors can follow from one to the next.
type line struct {
	last atomic.Pointer[Snapshot]
	// end is why the series is over.
	end atomic.Pointer[error]
}

// Feed holds a view's present snapshot. It has one writer at a time.
type Feed struct{ present atomic.Pointer[Snapshot] }

// Load returns nil while the view is not in memory.
func (f *Feed) Load() *Snapshot { return f.present.Load() }

// Publish makes a snapshot the present, and then wakes the cursors. It must follow from the present, if there is one.
func (f *Feed) Publish(next *Snapshot) {
	before := f.present.Load()
	if before == nil {
		f.Restart(next, nil)
		return
	}
	next.line, next.replaced = before.line, make(chan struct{})
	next.line.last.Store(next)
	f.present.Store(next)
	close(before.replaced)
}

// Restart makes a snapshot, or none, the present. Open cursors get what they lack up to here, and then why.
func (f *Feed) Restart(next *Snapshot, why error) {
	before := f.present.Load()
	if next != nil {
		first := *next
		next = &first
		next.line, next.replaced = &line{}, make(chan struct{})
		next.line.last.Store(next)
	}
	f.present.Store(next)
	if before != nil {
		before.line.end.Store(&why)
		close(before.replaced)
	}
}

// Latest returns the newest snapshot that follows from a published one. One that was never published is its own.
func (s *Snapshot) Latest() *Snapshot {
	if s.line == nil {
		return s
	}
	return s.line.last.Load()
}

// latest also returns why nothing more will follow, if that is so.
func (l *line) latest() (*Snapshot, error) {
	// The end is read first: whatever came before it is published by then.
	if why := l.end.Load(); why != nil {
		return l.last.Load(), *why
	}
	return l.last.Load(), nil
}
