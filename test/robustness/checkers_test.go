package robustness

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
)

func event(kind, name string, version uint64, content string) api.Event {
	return api.Event{Type: kind, Name: name, Version: version,
		Object: fmt.Sprintf(`{"metadata":{"name":%q,"resourceVersion":"%d"},"data":%q}`, name, version, content)}
}

// sound is a history with a calm, an outage that ends in a batch, and a write through the node.
func sound() *History {
	a2, b3, a4, b5 := event("ADDED", "a", 2, "one"), event("ADDED", "b", 3, "one"), event("MODIFIED", "a", 4, "two"), event("MODIFIED", "b", 5, "two")
	b6, a7 := event("MODIFIED", "b", 6, "three"), event("DELETED", "a", 7, "two")
	q := Query{Node: "n"}
	return &History{
		Truth: []api.Event{a2, b3, a4, b5, b6, a7},
		Calms: []Span{{5, 20}},
		Reads: []Read{
			{q, Span{11, 12}, http.StatusOK, 3, State{"a": a2.Object, "b": b3.Object}},
			{q, Span{16, 17}, http.StatusOK, 4, State{"a": a4.Object, "b": b3.Object}},
			{q, Span{21, 22}, 0, 0, nil},
			{q, Span{40, 41}, http.StatusOK, 7, State{"b": b6.Object}},
		},
		Writes: []Write{{"n", 15, 4}},
		Watches: []Watch{{
			Query: q, Span: Span{1, 50}, From: 1, Settled: 7, Ticks: []int64{10, 11, 14, 30, 31, 32},
			Events: []api.Event{a2, b3, a4, event("DELETED", "a", 4, "two"), b6, {Type: "BOOKMARK", Version: 7}},
		}},
		Bystanders: []Watch{{From: 3, Settled: 7, Events: []api.Event{a4, b5, b6, a7}}},
	}
}

func TestEachCheckerCatchesWhatBreaksItsPromise(t *testing.T) {
	drop := func(w *Watch, i int) { w.Events = slices.Delete(w.Events, i, i+1) }
	breaks := map[string]map[string]func(*History){
		"Faithful": {
			"swapped events":  func(h *History) { e := h.Watches[0].Events; e[0], e[1] = e[1], e[0] },
			"another object":  func(h *History) { h.Watches[0].Events[2] = event("MODIFIED", "a", 4, "wrong") },
			"another type":    func(h *History) { h.Watches[0].Events[2].Type = "ADDED" },
			"a batch in calm": func(h *History) { h.Calms[0].End = 35 },
		},
		"Whole": {
			"a part":            func(h *History) { delete(h.Reads[0].Objects, "b") },
			"unknown as empty":  func(h *History) { h.Reads[2].Code, h.Reads[2].Objects = http.StatusOK, State{} },
			"two states in one": func(h *History) { h.Reads[1].Objects["b"] = h.Truth[3].Object },
		},
		"Resumable": {
			"a skipped event":    func(h *History) { drop(&h.Watches[0], 1) },
			"an event twice":     func(h *History) { w := &h.Watches[0]; w.Events = slices.Insert(w.Events, 2, w.Events[2]) },
			"a lost deletion":    func(h *History) { drop(&h.Watches[0], 3) },
			"a bookmark too far": func(h *History) { h.Watches[0].Events = []api.Event{h.Truth[0], {Type: "BOOKMARK", Version: 3}} },
			"an open batch":      func(h *History) { drop(&h.Watches[0], 5) },
		},
		"Forward":    {"an older list": func(h *History) { h.Reads[3] = h.Reads[0] }},
		"Own writes": {"a stale read": func(h *History) { h.Reads[1].Version = 3 }},
		"Autonomous": {"503 for a held view": func(h *History) { h.Reads[2].Code = http.StatusServiceUnavailable }},
		"Convergent": {
			"a closed watch":  func(h *History) { h.Watches[0].Closed = true },
			"no catching up":  func(h *History) { h.Watches[0].Events = h.Watches[0].Events[:3] },
			"a lost deletion": func(h *History) { drop(&h.Watches[0], 3) },
		},
		"Isolated": {
			"a starved bystander": func(h *History) { drop(&h.Bystanders[0], 3) },
			"a bystander's batch": func(h *History) { drop(&h.Bystanders[0], 1) },
		},
	}
	for _, checker := range Checkers {
		if err := checker.Check(sound()); err != nil {
			t.Errorf("%s refuses a sound history: %v", checker.Promise, err)
		}
		if len(breaks[checker.Promise]) == 0 {
			t.Errorf("%s has no history that breaks it", checker.Promise)
		}
		for name, damage := range breaks[checker.Promise] {
			h := sound()
			if damage(h); checker.Check(h) == nil {
				t.Errorf("%s does not catch %s", checker.Promise, name)
			}
		}
	}
}
