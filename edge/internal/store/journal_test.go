package store

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// patchedView is a view of a resource whose patches go to the journal, with its model.
type patchedView struct {
	*View
	content content
}

func fillPatched(t rapid.TB, s *Store, namespace string, c content) *patchedView {
	t.Helper()
	v := s.Views.New(protocol.Scope{Version: "v1", Resource: "services", Namespace: namespace}, false)
	must(t, v.Commit(change(v, nil, c)))
	return &patchedView{v, c}
}

// patch gives an object a version, and so a body.
func (v *patchedView) patch(t rapid.TB, key string, version uint64) {
	t.Helper()
	old, next := v.content[key], maps.Clone(v.content)
	next[key] = pod(key, version, 5000+int(version%7))
	c := change(v.View, v.content, next)
	c.Content.Resource = v.Record().Resource
	c.Patches = []Patch{{Base: old.Digest, Result: c.Put[0], Delta: protocol.Diff(old.JSON, next[key].JSON)}}
	must(t, v.Commit(c))
	v.content = next
}

func TestPatchLeavesTheDatabaseAloneAndOutlastsAKill(t *testing.T) {
	for _, key := range []seal.Key{{}, keyOf("the key")} {
		dir := t.TempDir()
		s := open(t, dir, key, roomy)
		v := fillPatched(t, s, "a", podsOf("a", 3, 5000))
		s.Upkeep(retiredFor)
		before := filesOf(t, dir)
		v.patch(t, "a/pod-1", 6)
		v.Mark(func(marks *Marks) { marks.Heard = 99 })
		must(t, s.Views.SaveMarks())
		s.Upkeep(retiredFor)
		after := filesOf(t, dir)
		if after["db"] != before["db"] || after["db-wal"] != "" || len(after["db.changes"]) > 1500 {
			t.Errorf("the database was written, or the journal has %d bytes", len(after["db.changes"]))
		}
		// The second start has a key in any case, which the first may not have had.
		killed := open(t, after.restore(t), keyOf("the key"), roomy)
		must(t, compare(killed, killed.Views.All()[0], v.content))
		if version := killed.Views.All()[0].Record().Version; version != 99 {
			t.Errorf("the view is at %d", version)
		}
	}
}

func TestJournalCutAnywhereLeavesAnEarlierWholeState(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir, seal.Key{}, roomy)
	v := fillPatched(t, s, "a", podsOf("a", 2, 5000))
	states := map[uint64]content{v.Record().Version: v.content}
	for version := range uint64(3) {
		v.patch(t, "a/pod-0", 6+version)
		states[v.Record().Version] = v.content
	}
	whole, seen := filesOf(t, dir), map[uint64]bool{}
	for length := len(whole["db.changes"]); length >= 0; length -= 37 {
		cut := maps.Clone(whole)
		cut["db.changes"] = whole["db.changes"][:length] + "\x00\x00\xff"
		after := open(t, cut.restore(t), seal.Key{}, roomy)
		view := after.Views.All()[0]
		must(t, compare(after, view, states[view.Record().Version]))
		seen[view.Record().Version] = true
	}
	if len(seen) != len(states) {
		t.Errorf("only the versions %v were found", seen)
	}
}

func TestFoldAndDropLeaveNothingInTheJournal(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir, seal.Key{}, roomy)
	kept, dropped := fillPatched(t, s, "a", podsOf("a", 1, 5000)), fillPatched(t, s, "b", podsOf("b", 1, 5000))
	kept.patch(t, "a/pod-0", 6)
	replaced := ObjectOf(kept.content["a/pod-0"])
	kept.patch(t, "a/pod-0", 7)
	dropped.patch(t, "b/pod-0", 8)
	s.Views.Drop(dropped.View)
	s.Upkeep(retiredFor)
	if info, err := os.Stat(filepath.Join(dir, "db.changes")); err != nil || info.Size() > 0 {
		t.Errorf("the journal is left: %v", err)
	}
	if _, err := s.Bodies.read(replaced); err != nil {
		t.Errorf("a watcher that is behind gets %v", err)
	}
	s.Upkeep(0)
	must(t, compare(s, kept.View, kept.content))
	if want := viewOverhead + sizeOf(kept.content.records()); s.Views.Used() != want {
		t.Errorf("%d bytes are counted, want %d", s.Views.Used(), want)
	}
}

func TestViewsThatShareJournalledBodiesStayWhole(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		dir := t.TempDir()
		s, err := tryOpen(dir, seal.Key{}, roomy)
		must(rt, err)
		defer func() { s.Close() }()
		views := []*patchedView{fillPatched(rt, s, "", podsOf("a", 2, 5000)), fillPatched(rt, s, "a", podsOf("a", 2, 5000))}
		for range 12 {
			v, key := rapid.SampledFrom(views).Draw(rt, "view"), rapid.SampledFrom([]string{"a/pod-0", "a/pod-1"}).Draw(rt, "key")
			switch rapid.SampledFrom([]string{"patch", "patch", "patch", "put", "borrow", "erase", "upkeep", "kill"}).Draw(rt, "step") {
			case "patch": // with a step of two, it comes to the other view's body by another way
				v.patch(rt, key, v.content[key].Version+rapid.Uint64Range(1, 2).Draw(rt, "versions"))
			case "put":
				next := maps.Clone(v.content)
				next[key] = pod(key, v.content[key].Version+1, 100)
				must(rt, v.Commit(change(v.View, v.content, next)))
				v.content = next
			case "borrow":
				guest := s.Views.New(scopeOf("a"), false)
				c := change(guest, nil, v.content)
				c.Bodies = nil
				must(rt, guest.Commit(c))
				must(rt, compare(s, guest, v.content))
				s.Views.Drop(guest)
			case "erase":
				_, err := s.Bodies.sweep(0)
				must(rt, err)
			case "upkeep":
				s.Upkeep(0)
			case "kill":
				dir = filesOf(t, dir).restore(t)
				s.Close()
				s, err = tryOpen(dir, seal.Key{}, roomy)
				must(rt, err)
				for i, stored := range slices.All(s.Views.All()) {
					views[i].View = stored
				}
			}
			for _, v := range views {
				must(rt, compare(s, v.View, v.content))
			}
		}
	})
}

func TestDeletedObjectLeavesTheJournalWithTheNextUpkeep(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir, seal.Key{}, roomy)
	v := fillPatched(t, s, "a", podsOf("a", 2, 5000))
	v.patch(t, "a/pod-0", 6)
	// The first was never patched, and so is not worth a fold.
	for _, key := range []string{"a/pod-1", "a/pod-0"} {
		next := maps.Clone(v.content)
		delete(next, key)
		must(t, v.Commit(change(v.View, v.content, next)))
		v.content = next
		s.Upkeep(retiredFor)
		if left := filesOf(t, dir)["db.changes"] != ""; left != (len(next) > 0) {
			t.Errorf("without %s, the journal is left: %v", key, left)
		}
	}
}

func TestDamagedJournalIsCounted(t *testing.T) {
	dir := t.TempDir()
	v := fillPatched(t, open(t, dir, seal.Key{}, roomy), "a", podsOf("a", 1, 5000))
	v.patch(t, "a/pod-0", 6)
	v.patch(t, "a/pod-0", 7)
	all := filesOf(t, dir)
	whole := all["db.changes"]
	with := func(at int, text string) string { return whole[:at] + text + whole[at+len(text):] }
	zeros := func(count int) string { return strings.Repeat("\x00", count) }
	counts := map[string]float64{
		whole: 0, whole[:1]: 0, whole[:40]: 0, whole + zeros(20): 0, whole[:40] + zeros(len(whole)): 0,
		with(30, "damage"): 1, with(0, zeros(40)): 1, with(30, zeros(len(whole)/2)): 1, with(0, strings.Repeat("\xff", 40)): 1, with(1, "\x7f"): 1,
	}
	for journal, want := range counts {
		all["db.changes"] = journal
		registry := prometheus.NewRegistry()
		registry.MustRegister(open(t, all.restore(t), seal.Key{}, roomy).corruptions)
		metrics, err := registry.Gather()
		must(t, err)
		if got := metrics[0].GetMetric()[0].GetCounter().GetValue(); got != want {
			t.Errorf("%q counts %v times", journal, got)
		}
	}
}
