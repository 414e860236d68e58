package promise

import "fmt"

// Activity shows that the clients had work to do. A history without it breaks no promise either.
type Activity struct{ Changes, Reads, Writes, Events int }

// Activity counts the reads and the writes through a node that succeeded.
func (h *History) Activity() Activity {
	a := Activity{Changes: len(h.Truth)}
	for _, r := range h.Reads {
		if r.Answered() {
			a.Reads++
		}
	}
	for _, w := range h.Writes {
		if w.Node != "" && w.Acknowledged() {
			a.Writes++
		}
	}
	for _, s := range h.Sessions {
		for _, w := range s.Watches {
			a.Events += len(w.Events)
		}
	}
	return a
}

// Add adds another run's.
func (a *Activity) Add(other Activity) {
	a.Changes += other.Changes
	a.Reads += other.Reads
	a.Writes += other.Writes
	a.Events += other.Events
}

func (a Activity) String() string {
	return fmt.Sprintf("%d changes, %d reads, %d writes through a node, %d events", a.Changes, a.Reads, a.Writes, a.Events)
}
