package promise

import (
	"math"
	"sort"

	"k8s.io/apimachinery/pkg/watch"
)

// step is an event that the apiserver sends to a scope's watchers, and when it was made.
type step struct {
	Type watch.EventType
	Object
	made Span
}

func (s step) is(e Event) bool { return s.Type == e.Type && s.Object == e.Object }

// steps are in the order of their versions.
type steps []step

func (all steps) after(version uint64) steps {
	return all[sort.Search(len(all), func(i int) bool { return all[i].Version > version }):]
}

func (all steps) upTo(version uint64) steps { return all[:len(all)-len(all.after(version))] }

// window is the versions between two steps, in which nothing changes.
type window struct {
	from, until uint64
	// ended is when the step at until was made.
	ended Span
}

func (all steps) window(version uint64) window {
	w := window{until: math.MaxUint64, ended: instant(math.MaxInt64)}
	if before := all.upTo(version); len(before) > 0 {
		w.from = before[len(before)-1].Version
	}
	if next := all.after(version); len(next) > 0 {
		w.until, w.ended = next[0].Version, next[0].made
	}
	return w
}

// timeline is the truth of one scope.
type timeline struct {
	steps
	byName map[string]steps
}

func newTimeline(changes []Change, matches func(string) bool, form Form) *timeline {
	t, state := &timeline{byName: map[string]steps{}}, State{}
	for _, c := range changes {
		before, was := state[c.Name]
		next := step{Type: watch.Added, made: c.Span}
		switch {
		case c.Type != string(watch.Deleted) && matches(c.Object):
			next.Object = ParseObject(c.Object, form)
			if was {
				next.Type = watch.Modified
			}
		case was:
			// What leaves a scope has its previous content and the new version.
			next.Type, next.Object = watch.Deleted, before
			next.Version = c.Version
		default:
			continue
		}
		state.Apply(Event{Type: next.Type, Object: next.Object})
		t.steps = append(t.steps, next)
		t.byName[c.Name] = append(t.byName[c.Name], next)
	}
	return t
}

// object returns the zero value for one that is absent.
func (t *timeline) object(name string, version uint64) Object {
	if before := t.byName[name].upTo(version); len(before) > 0 && before[len(before)-1].Type != watch.Deleted {
		return before[len(before)-1].Object
	}
	return Object{}
}

func (t *timeline) state(version uint64) State {
	state := State{}
	for name := range t.byName {
		if object := t.object(name, version); object.Name != "" {
			state[name] = object
		}
	}
	return state
}

// windows returns where in the timeline an answer may be from, earliest first. Only a 404 leaves a choice.
func (t *timeline) windows(r Read) []window {
	if r.Name == "" {
		return []window{t.window(r.Version)}
	}
	if object, found := r.Objects[r.Name]; found {
		return []window{t.window(object.Version)}
	}
	absent := []window{t.window(0)}
	for _, s := range t.steps {
		if s.Type == watch.Deleted && s.made.Start < r.End {
			absent = append(absent, t.window(s.Version))
		}
	}
	return absent
}

// latest returns the last of an answer's windows.
func (t *timeline) latest(r Read) window {
	all := t.windows(r)
	return all[len(all)-1]
}

// lastTrue returns the last window, of those begun by an answer's end, in which the scope had the answer's objects.
// For a list, that is later than its version's if objects have only come and gone since.
func (t *timeline) lastTrue(r Read) window {
	last := t.latest(r)
	if r.Name != "" {
		return last
	}
	differing := map[string]bool{}
	for _, s := range t.after(r.Version) {
		if s.made.Start >= r.End {
			break
		}
		differing[s.Name] = true
		if t.object(s.Name, s.Version) == t.object(s.Name, r.Version) {
			delete(differing, s.Name)
		}
		if len(differing) == 0 {
			last = t.window(s.Version)
		}
	}
	return last
}
