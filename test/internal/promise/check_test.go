package promise

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/watch"
)

// lateWrite has the node write at version 8, after three changes that its dormant views have not seen.
func lateWrite(h *History, code int) {
	h.write("b", 8, code, span(32.9, 33.1))
	h.read(70).Code = 0
	h.Sessions = h.Sessions[sheltered:]
}

var breaks = []struct {
	promise, rule, name string
	damage              func(*History)
}{
	{"Faithful", "not the apiserver's", "a merged event in a calm", func(h *History) { h.firstWatch(withBookmarks).drop(0) }},
	{"Faithful", "not the apiserver's", "other content", func(h *History) { h.firstWatch(withBookmarks).Events[1].Sum++ }},
	{"Faithful", "not the apiserver's", "a catch-up in a calm", func(h *History) { h.Calms[1] = Calm{span(25, 120), 4, 9} }},

	{"Whole", "a list is not", "a part", func(h *History) { delete(h.read(4).Objects, "b") }},
	{"Whole", "a list is not", "unknown as empty", func(h *History) { *h.read(4) = list(4, 0) }},
	{"Whole", "a list is not", "two states in one", func(h *History) { *h.read(111) = list(111, 8, 5, 7) }},
	{"Whole", "a list is not", "a first page that is not the first", func(h *History) {
		*h.read(4) = list(4, 3, 3)
		h.read(4).Unfinished = true
	}},
	{"Whole", "a get has", "a get of other content", func(h *History) { h.read(13).Objects["a"] = Object{Name: "a", UID: "uid-a", Version: 4} }},

	{"Resumable", "left with a state", "a lost deletion", func(h *History) { h.firstWatch(withBookmarks).drop(2) }},
	{"Resumable", "left with a state", "a lost deletion without bookmarks", func(h *History) { h.firstWatch(withoutBookmarks).drop(0) }},
	{"Resumable", "left with a state", "a bookmark too far", func(h *History) { h.firstWatch(withBookmarks).Events[1] = bookmark(4, 11) }},
	{"Resumable", "left with a state", "a resume that skips the rest of a catch-up", func(h *History) {
		h.rewatch(watching(4, 12.02, 101.001, event(5, 101), event(8, 101)), watching(8, 101.01, 130, event(9, 112)))
	}},
	{"Resumable", "late or twice", "an event twice", func(h *History) { h.firstWatch(withBookmarks).Events[1] = event(3, 11) }},
	{"Resumable", "deletion comes twice", "the same deletion at a resume", func(h *History) {
		h.rewatch(watching(4, 12.02, 105, stamped(4, 101)), watching(4, 105.01, 130, stamped(4, 105.02)))
		h.Truth = slices.Concat(truth[:3], truth[4:5])
	}},
	{"Resumable", "gets 410", "410 after a whole catch-up", func(h *History) {
		h.Sessions[withoutBookmarks].Watches[1] = watching(8, 105.01, 105.02, errorEvent(http.StatusGone, 105.02))
	}},
	{"Resumable", "gets 410", "410 after a restart, though nothing has changed", func(h *History) {
		h.Faults = append(h.Faults, Fault{"killed", "n", Kills, span(104.9, 106)})
		h.Sessions[withoutBookmarks].Watches[1] = watching(8, 107, 107.02, errorEvent(http.StatusGone, 107.01))
	}},
	{"Resumable", "gets 410", "410 in a long fault of the cluster, though nothing has changed", func(h *History) {
		h.Faults = append(h.Faults, Fault{Span: span(80, 100)})
		h.Sessions[withoutBookmarks].Watches[1] = watching(8, 105.01, 105.02, errorEvent(http.StatusGone, 105.02))
	}},
	{"Resumable", "another error", "an error of the node's", func(h *History) {
		h.firstWatch(withBookmarks).Events[6] = errorEvent(http.StatusServiceUnavailable, 112)
	}},
	{"Resumable", "did not allow", "an unasked bookmark", func(h *History) { h.Sessions[withBookmarks].Bookmarks = false }},
	{"Resumable", "cluster never had", "other content in a catch-up", func(h *History) { h.firstWatch(withBookmarks).Events[3].Sum++ }},
	{"Resumable", "does not fit", "an addition of what is there", func(h *History) { h.firstWatch(withBookmarks).Events[4].Type = watch.Added }},
	{"Resumable", "a deletion is not of", "a deletion with other content", func(h *History) { h.firstWatch(withBookmarks).Events[2].Sum++ }},

	{"Forward", "earlier state", "an older list", func(h *History) { h.add(list(14, 3, 2, 3)) }},
	{"Forward", "earlier state", "an older get", func(h *History) { h.add(get(14, "a", 2)) }},
	{"Forward", "earlier state", "a 404 from before the object", func(h *History) { h.add(get(111.6, "c")) }},
	{"Forward", "earlier state", "an object back after its 404", func(h *History) { h.add(get(115, "c", 5)) }},
	{"Forward", "lower version", "the same state at a lower version", func(h *History) { h.add(list(113, 10, 8)) }},

	{"Own writes", "lacks an acknowledged", "a stale list", func(h *History) { *h.read(12) = list(12, 3, 2, 3) }},
	{"Own writes", "lacks an acknowledged", "a get of what was deleted", func(h *History) { *h.read(113) = get(113, "c", 5) }},
	{"Own writes", "lacks an acknowledged", "a list with what was deleted", func(h *History) { *h.read(114) = list(114, 8, 5, 8) }},

	{"Autonomous", "refuses", "503 with only a later write", func(h *History) { h.add(refusal(50, all)) }},
	{"Autonomous", "refuses", "503 for a 404", func(h *History) { h.add(refusal(50, Get("n", "c"))) }},
	{"Autonomous", "refuses", "503 after a write of another name", func(h *History) {
		lateWrite(h, http.StatusOK)
		h.add(refusal(50, Get("n", "a")))
	}},
	{"Autonomous", "refuses", "503 after a write that was not acknowledged", func(h *History) {
		lateWrite(h, http.StatusServiceUnavailable)
		h.add(refusal(50, all))
	}},
	{"Autonomous", "refuses", "503 for a view that was awake at the write", func(h *History) {
		h.write("b", 8, http.StatusOK, span(32.9, 33.1))
		h.add(refusal(50, all))
	}},
	{"Autonomous", "refuses", "503 for a view that was cheap to refresh", func(h *History) {
		h.Sessions = nil
		h.Reads = []Read{list(4, 3, 2, 3), refusal(50, all)}
	}},
	{"Autonomous", "refuses", "a read that hangs", func(h *History) { h.add(Read{Query: all, Span: span(22, 99)}) }},

	{"Convergent", "closes a watch", "a closed watch", func(h *History) { h.firstWatch(withBookmarks).Left = false }},
	{"Convergent", "closes a watch", "410 in place of a catch-up", func(h *History) {
		w := h.firstWatch(withBookmarks)
		w.Events, w.Left = append(w.Events[:2], errorEvent(http.StatusGone, 101)), false
	}},
	{"Convergent", "closes a watch", "410 after a short fault of the cluster", func(h *History) {
		w := h.firstWatch(withBookmarks)
		w.Events, w.Left = append(w.Events[:2], errorEvent(http.StatusGone, 101)), false
		h.Faults = append(h.Faults, Fault{Span: span(90, 100)})
	}},
	{"Convergent", "does not catch up", "no catching up", func(h *History) { h.rewatch(watching(4, 12.02, 130)) }},

	{"Isolated", "reach a bystander", "a starved bystander", func(h *History) { h.firstWatch(sheltered).Events[5].At = at(101) }},
	{"Isolated", "reach a bystander", "a bystander's catch-up", func(h *History) { h.firstWatch(sheltered).drop(4) }},

	{"Bounded", "disk budget", "too much on disk", func(h *History) { h.Samples[0].ViewBytes = 2 << 20 }},
	{"Bounded", "memory budget", "too much in memory", func(h *History) { h.Samples[0].MemoryBytes = 2 << 20 }},
	{"Bounded", "a read fails", "a refusal in place of forwarding", func(h *History) { h.add(refusal(15, Get("n", "large"))) }},
	{"Bounded", "a watch fails", "a refused watch", func(h *History) { h.rewatch(&Watch{Span: span(13, 14), From: 4, Code: http.StatusServiceUnavailable}) }},

	{"Thrifty", "a read costs", "bodies for a small answer", func(h *History) { h.Bills[0].Bytes = 600_000 }},
	{"Thrifty", "nobody reads", "following what nobody reads", func(h *History) { h.Bills[1].Bytes = 600_000 }},

	{"Honest", "old answer has no", "old data without a warning", func(h *History) { h.read(70).Warning = "" }},
	{"Honest", "a warning understates", "a young age for old data", func(h *History) { *h.read(70) = warned(*h.read(70), "29s") }},
	{"Honest", "offline answer has no", "no warning while offline", func(h *History) { h.add(list(25, 4, 4, 3)) }},
	{"Honest", "the metric understates", "no lag in the metrics", func(h *History) { h.Samples[0].Lag = 0 }},
	{"Honest", "consistent read", "a consistent read that trails", func(h *History) {
		h.configure(func(s *Settings) { s.ConsistentReads = true })
		h.add(get(3.5, "b"))
	}},
}

func TestEachCheckerCatchesWhatBreaksItsPromise(t *testing.T) {
	tested := map[string]bool{}
	for _, b := range breaks {
		tested[b.promise] = true
		h := sound()
		b.damage(h)
		found := Check(h)
		if !slices.ContainsFunc(found, func(v Violation) bool { return v.Promise == b.promise && strings.Contains(v.Rule, b.rule) }) {
			t.Errorf("%s does not catch %s. The checkers found %v", b.promise, b.name, found)
		}
	}
	for _, checker := range checkers {
		if !tested[checker.promise] {
			t.Errorf("%s has no history that breaks it", checker.promise)
		}
	}
}

func TestCheckersAcceptWhatThePromisesAllow(t *testing.T) {
	for name, vary := range map[string]func(*History){
		"a sound history": func(*History) {},
		"a deletion that is held back to end a catch-up": func(h *History) {
			h.firstWatch(withoutBookmarks).Events = []Event{event(5, 101), event(8, 101), stamped(8, 101)}
		},
		"the whole catch-up again after a part": func(h *History) {
			h.rewatch(watching(4, 12.02, 101.001, stamped(4, 101)), watching(4, 101.01, 130, stamped(4, 102), event(5, 102), event(8, 102), event(9, 112)))
		},
		"the apiserver's events after a part": func(h *History) {
			h.rewatch(watching(4, 12.02, 101.001, stamped(4, 101), event(5, 101)), watching(5, 101.01, 130, event(6, 102), event(7, 102), event(8, 102), event(9, 112)))
		},
		"410 after a part": func(h *History) {
			h.rewatch(watching(4, 12.02, 101.001, stamped(4, 101), event(5, 101)), watching(5, 101.01, 101.03, errorEvent(http.StatusGone, 101.02)))
		},
		"the apiserver's 410 for a change that the cloud has long been unable to bring": func(h *History) {
			h.Faults = append(h.Faults, Fault{Span: span(80, 100)})
			h.Sessions[withoutBookmarks].Watches[1] = watching(8, 105.01, 113, errorEvent(http.StatusGone, 113))
		},
		"410 for a version that a diverted watch has had from the apiserver": func(h *History) {
			h.Faults = append(h.Faults, Fault{Span: span(96, 111.5)})
			h.Calms = h.Calms[:1]
			h.Sessions[withoutBookmarks].Watches[1] = watching(8, 105.01, 115, event(9, 112))
			h.Sessions[withoutBookmarks].Watches = append(h.Sessions[withoutBookmarks].Watches, watching(9, 115.01, 116, errorEvent(http.StatusGone, 116)))
		},
		"a watch that ends with its node": func(h *History) {
			h.Faults = append(h.Faults, Fault{"killed", "n", Kills, span(129, 131)})
			h.firstWatch(withBookmarks).Left = false
		},
		"two deletions at one version": func(h *History) {
			h.Truth = append(h.Truth, change(watch.Deleted, "b", 9, "three", 112))
			second := Event{Type: watch.Deleted, Object: ParseObject(h.Truth[8].Object, Full), At: at(112)}
			for _, s := range h.Sessions {
				last := s.Watches[len(s.Watches)-1]
				last.Events = append(last.Events, second)
			}
			*h.read(114) = list(114, 9)
		},
		"a lower version than the apiserver's for the same state": func(h *History) {
			h.add(list(113, 10, 8))
			h.Reads[len(h.Reads)-2].Forwarded, h.Reads[len(h.Reads)-3].Forwarded = true, true
		},
		"the same objects at a lower version than the apiserver's, when one has come and gone": func(h *History) {
			theirs, own := list(113, 9), list(113.5, 4)
			theirs.Fields, own.Fields, theirs.Forwarded = "metadata.name=c", "metadata.name=c", true
			h.add(theirs, own)
		},
		"503 for a dormant view that was costly to refresh": func(h *History) {
			lateWrite(h, http.StatusOK)
			h.add(refusal(50, all))
		},
		"503 after a write that waited in vain": func(h *History) {
			h.write("b", 8, http.StatusOK, span(32.9, 38))
			h.read(70).Code = 0
			h.add(refusal(50, all))
		},
		"503 after a write that the cloud has long been unable to follow": func(h *History) {
			h.Faults = append(h.Faults, Fault{Span: span(96, 112.5)})
			h.Reads = h.Reads[:len(h.Reads)-2]
			h.Calms = h.Calms[:1]
			h.Sessions = h.Sessions[sheltered:]
			h.add(refusal(113, all))
		},
		"503 after a diverted watch has shown a change": func(h *History) {
			h.Faults = append(h.Faults, Fault{Span: span(96, 111.5)})
			h.Reads = h.Reads[:len(h.Reads)-2]
			h.Calms = h.Calms[:1]
			h.Writes[1].Node = ""
			h.add(refusal(113, all))
		},
		"a sheltered watcher's event that came before the shelter began": func(h *History) { h.Shelters[0].Start = at(30.5) },
		"503 under a small disk budget": func(h *History) {
			h.configure(func(s *Settings) { s.DiskBudget = 1000 })
			h.add(refusal(50, all))
		},
		"503 for an empty view that nobody has read": func(h *History) {
			h.configure(func(s *Settings) { s.ResyncPeriod = 5 * time.Second })
			h.add(refusal(25, Get("n", "c")))
		},
		"503 in place of something older than a consistent read": func(h *History) {
			h.configure(func(s *Settings) { s.ConsistentReads = true })
			h.read(13).Forwarded = true
			h.add(refusal(50, all))
		},
		"following a view for a while, when the time of its changes is known only roughly": func(h *History) {
			for i := 3; i < 7; i++ {
				h.Truth[i].Start = at(12)
			}
			h.Bills = append(h.Bills, Bill{"n", span(20, 60), 200_000})
		},
		"no warning for an old version whose objects are the present's": func(h *History) {
			unchanged := list(113, 4)
			unchanged.Fields = "metadata.name=c"
			h.add(unchanged)
		},
		"an overstated age": func(h *History) { *h.read(70) = warned(*h.read(70), "1h0m0s") },
	} {
		h := sound()
		vary(h)
		if found := Check(h); len(found) > 0 {
			t.Errorf("the checkers refuse %s: %v", name, found)
		}
	}
}

func TestAnExplanationHasWhatLedToTheViolation(t *testing.T) {
	h := sound()
	h.add(refusal(50, all))
	var story strings.Builder
	h.Explain(&story, Check(h)[0])
	for _, part := range []string{"Autonomous is broken", "00:00:21.000 FAULT   link cut", "cluster DELETED a@6", "PATCH a", "since 00:00:50.000: 503", "MODIFIED a@4"} {
		if !strings.Contains(story.String(), part) {
			t.Errorf("%q is missing from:\n%s", part, &story)
		}
	}
	if strings.Contains(story.String(), "DELETED c@9") {
		t.Errorf("what came later is in:\n%s", &story)
	}
}
