package store

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// machine is a store beside its model. Its views draw on the same few objects.
type machine struct {
	*Store
	dir    string
	key    seal.Key
	budget int64
	views  [3]modelView
}

type modelView struct {
	*View
	// members is nil before the first commit.
	members, staged content
}

func drawPods(t *rapid.T) content {
	c := content{}
	for _, n := range rapid.SliceOfN(rapid.IntRange(0, 11), 0, 4).Draw(t, "pods") {
		key := []string{"a/p", "a/q", "b/p", "b/q"}[n%4]
		c[key] = pod(key, uint64(1+n/4), []int{200, 900, 5000}[n%3])
	}
	return c
}

func (m *machine) pick(t *rapid.T) *modelView {
	i := rapid.IntRange(0, len(m.views)-1).Draw(t, "view")
	if m.views[i].View == nil {
		m.views[i] = modelView{View: m.Views.New(scopeOf(fmt.Sprint(i)), false), staged: content{}}
	}
	return &m.views[i]
}

// fitted says whether a write was made.
func (m *machine) fitted(t *rapid.T, err error) bool {
	t.Helper()
	if m.budget == roomy || !errors.Is(err, ErrOverBudget) {
		must(t, err)
	}
	return err == nil
}

func (m *machine) stage(t *rapid.T) {
	v, fresh, offered := m.pick(t), drawPods(t), drawPods(t)
	var borrowed []*Object
	for _, r := range offered.records() {
		if fresh[r.Key] == nil {
			borrowed = append(borrowed, ObjectOf(r))
		}
	}
	staged, err := v.Stage(fresh.records(), borrowed)
	if !m.fitted(t, err) {
		return
	}
	maps.Copy(offered, fresh)
	for _, o := range staged {
		v.staged[o.Key] = offered[o.Key]
	}
	for _, r := range offered {
		if (fresh[r.Key] != nil || m.held()[r.Digest] != nil) && v.staged[r.Key] != r {
			t.Fatalf("%s is on disk, and was not staged", r.Key)
		}
	}
}

func (m *machine) commit(t *rapid.T) {
	v, next := m.pick(t), content{}
	maps.Copy(next, v.members)
	for _, r := range drawPods(t).records() {
		delete(next, r.Key)
	}
	maps.Copy(next, drawPods(t))
	maps.Copy(next, v.staged)
	from := v.members
	if rapid.Bool().Draw(t, "whole") {
		from = nil
	}
	c := change(v.View, from, next)
	c.Bodies = slices.DeleteFunc(c.Bodies, func(r *record.Record) bool { return v.staged[r.Key] == r || v.members[r.Key] == r })
	// These were replaced within the commit.
	c.Bodies = append(c.Bodies, drawPods(t).records()...)
	if m.fitted(t, v.Commit(c)) {
		v.members, v.staged = next, content{}
		v.Unstage()
	}
}

func (m *machine) reopen(t *rapid.T) {
	if m.Store != nil {
		m.Close()
	}
	var err error
	m.Store, err = tryOpen(m.dir, m.key, m.budget)
	must(t, err)
	stored := m.Views.All()
	for i, v := range m.views {
		at := slices.IndexFunc(stored, func(found *View) bool { return found.Record().Scope.Namespace == fmt.Sprint(i) })
		if (at >= 0) != (v.members != nil) || at >= 0 && stored[at].Record().Version != v.Record().Version {
			t.Fatalf("view %d is not as it was committed", i)
		}
		m.views[i] = modelView{}
		if at >= 0 {
			m.views[i] = modelView{stored[at], v.members, content{}}
		}
	}
}

func (m *machine) held() map[protocol.Digest]*record.Record {
	held := map[protocol.Digest]*record.Record{}
	for _, v := range m.views {
		for _, r := range append(v.members.records(), v.staged.records()...) {
			held[r.Digest] = r
		}
	}
	return held
}

func (m *machine) number(t *rapid.T, query string) (number int64) {
	must(t, m.disk.read(func(c *connection) (err error) {
		number, err = c.number(query)
		return err
	}))
	return number
}

func (m *machine) upkeep(t *rapid.T) {
	m.Upkeep(0)
	staging := slices.ContainsFunc(m.views[:], func(v modelView) bool { return len(v.staged) > 0 })
	held := slices.Collect(maps.Values(m.held()))
	if got, want := *m.disk.totals.Load(), (totals{int64(len(held)), sizeOf(held)}); !staging && got != want {
		t.Fatalf("the disk has %+v, and the views need %+v", got, want)
	}
}

func (m *machine) check(t *rapid.T) {
	must(t, m.Health())
	for _, v := range m.views {
		if v.members != nil {
			must(t, compare(m.Store, v.View, v.members))
		}
		for _, r := range v.staged {
			if !m.Bodies.OnDisk(ObjectOf(r)) {
				t.Fatalf("%s was staged, and is gone", r.Key)
			}
		}
	}
	rows := totals{m.number(t, "SELECT count(*) FROM bodies"), m.number(t, "SELECT coalesce(sum(size), 0) FROM bodies")}
	if stored := (totals{m.number(t, "SELECT bodies FROM totals"), m.number(t, "SELECT bytes FROM totals")}); stored != rows || *m.disk.totals.Load() != rows {
		t.Fatalf("the rows are %+v, and the totals %+v on disk and %+v in memory", rows, stored, m.disk.totals.Load())
	}
	if m.Views.Used() > m.budget {
		t.Fatalf("%d of %d bytes are used", m.Views.Used(), m.budget)
	}
}

func TestStoreMatchesItsModelWithinTheBudgetAndLeavesNothingBehind(t *testing.T) {
	parent := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(parent, "")
		must(t, err)
		m := &machine{dir: dir, budget: rapid.SampledFrom([]int64{roomy, 24 << 10, 10 << 10}).Draw(t, "budget")}
		if rapid.Bool().Draw(t, "encrypted") {
			m.key = keyOf("right")
		}
		m.reopen(t)
		defer func() { m.Close() }()
		drop := func(v *modelView) {
			if v.View != nil {
				m.Views.Drop(v.View)
			}
			*v = modelView{}
		}
		t.Repeat(map[string]func(*rapid.T){
			"": m.check, "stage": m.stage, "commit": m.commit, "commit again": m.commit, "upkeep": m.upkeep, "reopen": m.reopen,
			"drop":    func(t *rapid.T) { drop(m.pick(t)) },
			"reserve": func(t *rapid.T) { m.fitted(t, m.pick(t).Reserve(rapid.Int64Range(0, 8<<10).Draw(t, "bytes"))) },
			"unstage": func(t *rapid.T) {
				v := m.pick(t)
				v.Unstage()
				clear(v.staged)
			},
		})
		for i := range m.views {
			drop(&m.views[i])
		}
		m.upkeep(t)
		rows := m.number(t, "SELECT (SELECT count(*) FROM views) + (SELECT count(*) FROM members) + (SELECT count(*) FROM loose) + (SELECT count(*) FROM bodies)")
		if rows != 0 || m.Views.Free() != m.budget {
			t.Fatalf("%d rows are left, and %d bytes free", rows, m.Views.Free())
		}
	})
}

func TestLastSixteenthOfTheBudgetIsForSmallViews(t *testing.T) {
	const budget = 1 << 20
	s := open(t, t.TempDir(), seal.Key{}, budget)
	large := s.Views.New(scopeOf("large"), false)
	if _, short := errors.AsType[*Shortage](large.Commit(change(large, nil, podsOf("large", 1, budget*31/32)))); !short || s.Views.Used() != 0 {
		t.Fatalf("a large view takes the reserve: %d bytes are used", s.Views.Used())
	}
	must(t, large.Commit(change(large, nil, podsOf("large", 1, budget*15/16-2000))))
	if err := s.Views.New(scopeOf("medium"), false).Reserve(budget/32 + 1); !errors.Is(err, ErrOverBudget) {
		t.Errorf("a view that is not small gets %v", err)
	}
	fill(t, s, "small", podsOf("small", 1, budget/40))
}

func TestReservedRoomIsNobodyElses(t *testing.T) {
	s, c := open(t, t.TempDir(), seal.Key{}, 1<<20), podsOf("a", 6, 100<<10)
	first, second := s.Views.New(scopeOf("a"), false), s.Views.New(scopeOf("b"), false)
	must(t, first.Reserve(sizeOf(c.records())))
	if err := second.Commit(change(second, nil, podsOf("b", 5, 100<<10))); !errors.Is(err, ErrOverBudget) {
		t.Errorf("another view gets %v", err)
	}
	_, err := first.Stage(c.records(), nil)
	must(t, err)
}

func TestGainIsWhatDroppingTheViewsFrees(t *testing.T) {
	for _, going := range [][]int{{0}, {1}, {0, 1}, {2}, {0, 1, 2}} {
		s, shared, staged := open(t, t.TempDir(), seal.Key{}, 1<<20), podsOf("a", 3, 10<<10), podsOf("b", 2, 20<<10)
		views := []*View{fill(t, s, "a", shared), fill(t, s, "", shared), fill(t, s, "b", staged)}
		_, err := s.Views.New(scopeOf("c"), false).Stage(staged.records()[:1], nil)
		must(t, err)
		var dropped []*View
		for _, i := range going {
			dropped = append(dropped, views[i])
		}
		before := s.Views.Used()
		gain, err := s.Views.Gain(dropped...)
		must(t, err)
		s.Views.Drop(dropped...)
		_, err = s.Bodies.sweep(0)
		must(t, err)
		// A staged body has no member, which puts the budget's count of shared ones out by one.
		if freed := before - s.Views.Used(); gain < freed || gain > freed+memberOverhead {
			t.Errorf("views %v promised %d bytes and freed %d", going, gain, freed)
		}
	}
}

func TestCommitThatNamesAMissingBodyChangesNothing(t *testing.T) {
	s, before := open(t, t.TempDir(), seal.Key{}, roomy), podsOf("a", 3, 10)
	v := fill(t, s, "a", before)
	c := change(v, before, podsOf("b", 3, 10))
	c.Bodies = c.Bodies[:2]
	if err := v.Commit(c); !errors.Is(err, ErrLost) {
		t.Errorf("the commit gets %v", err)
	}
	must(t, compare(s, v, before))
}

func TestPartReadsOneNamespaceOrNameOfAViewOfManyPages(t *testing.T) {
	s, c := open(t, t.TempDir(), keyOf("right"), roomy), podsOf("a", membersPerQuery, 0)
	maps.Copy(c, podsOf("b", 3, 0))
	v := fill(t, s, "", c)
	must(t, v.Members(func(*Object) error { return nil }))
	for names, want := range map[[2]string]int{{"a", ""}: membersPerQuery, {"b", ""}: 3, {"a", "pod-1"}: 1, {"b", "pod-9"}: 0} {
		got := 0
		must(t, v.Part(names[0], names[1], func(*Object) error { got++; return nil }))
		if got != want {
			t.Errorf("%q has %d objects, want %d", names, got, want)
		}
	}
}

func TestMarksAndEntriesOutlastAReopenAndMissedWritesEndAtTheirVersion(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir, seal.Key{}, roomy)
	v := fill(t, s, "", content{})
	v.Miss(protocol.Written{Scope: scopeOf("reached"), Version: 12})
	v.Mark(func(m *Marks) { m.Heard = 15 })
	must(t, s.Views.SaveMarks())
	// Further ahead, a view that cannot answer would keep the views inside it from answering.
	v.Miss(protocol.Written{Scope: scopeOf("missed"), Version: 20})
	v.Mark(func(m *Marks) { m.Heard = 18 })
	must(t, s.Views.SaveMarks())
	s.Save(Rights, map[string][]byte{"kept": []byte("1"), "deleted": []byte("2")})
	s.Save(Rights, map[string][]byte{"deleted": nil})
	s = open(t, filesOf(t, dir).restore(t), seal.Key{}, roomy)
	if r := s.Views.All()[0].Record(); r.Version != 15 || !slices.Equal(r.Missed, []protocol.Written{{Scope: scopeOf("missed"), Version: 20}}) {
		t.Errorf("the record is %+v", r)
	}
	if rights := s.Entries(Rights); len(rights) != 1 || string(rights["kept"]) != "1" || len(s.Entries(Callers)) > 0 {
		t.Errorf("the rights are %q", rights)
	}
}

func TestReplacedBodyLeavesTheDiskInTimeAndStaysForWatchers(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s, before := open(t, t.TempDir(), seal.Key{}, roomy), podsOf("a", 1, 10)
		var running sync.WaitGroup
		running.Go(func() { _ = s.Run(t.Context()) })
		t.Cleanup(running.Wait)
		v, old := fill(t, s, "a", before), before.records()[0]
		time.Sleep(6 * time.Second)
		must(t, v.Commit(change(v, before, content{})))
		time.Sleep(retiredFor)
		early := !s.Bodies.OnDisk(ObjectOf(old))
		time.Sleep(45*time.Second - retiredFor)
		if json, _ := s.Bodies.read(ObjectOf(old)); early || s.Bodies.OnDisk(ObjectOf(old)) || !bytes.Equal(json, old.JSON) {
			t.Errorf("gone early: %t; in memory: %q", early, json)
		}
		v.ForgetRetired()
		if _, err := s.Bodies.read(ObjectOf(old)); !errors.Is(err, ErrGone) || s.Bodies.retired.account.Used() != 0 {
			t.Errorf("a forgotten body gives %v, and takes %d bytes", err, s.Bodies.retired.account.Used())
		}
	})
}

func TestDeletedBodiesCannotBeRecoveredFromTheFiles(t *testing.T) {
	dir, all := t.TempDir(), content{}
	s := open(t, dir, seal.Key{}, roomy)
	for i := range 900 {
		key := fmt.Sprintf("a/pod-%d", i)
		all[key] = pod(key, 5, []int{60, 150, 400, 900, 9000}[i%5])
	}
	v, kept := fill(t, s, "a", all), all
	// Deleting in rounds has SQLite move the rows that later rounds delete.
	for round := range 3 {
		next := maps.Clone(kept)
		for i := round; i < len(all); i += 4 {
			delete(next, fmt.Sprintf("a/pod-%d", i))
		}
		must(t, v.Commit(change(v, kept, next)))
		s.Upkeep(0)
		kept = next
	}
	must(t, compare(s, v, kept))
	left := filesOf(t, dir)
	for key, r := range all {
		// The masked head of a body is readable to whoever also finds its digest.
		digest := binary.AppendUvarint(binary.AppendUvarint(nil, r.Digest[0]), r.Digest[1])
		readable := left.have(string(digest)) && left.have(string(codec{}.sealBody(r.JSON, r.Digest)[:64])) || left.have(secretOf(key))
		if readable != (kept[key] != nil) {
			t.Errorf("%s: readable %t, kept %t", key, readable, kept[key] != nil)
		}
	}
}

func TestErasingSmallBodiesNeverTakesTheStoreOverItsBudget(t *testing.T) {
	const budget = 64 << 10
	s, shared, gone := open(t, t.TempDir(), seal.Key{}, budget), podsOf("a", 20, 0), podsOf("b", 100, 0)
	s.Views.Drop(fill(t, s, "b", gone))
	for fits := true; fits; {
		v := s.Views.New(scopeOf("a"), false)
		fits = v.Commit(change(v, nil, shared)) == nil
		if used := s.Views.Used(); used > budget {
			t.Fatalf("%d of %d bytes are used", used, budget)
		}
	}
	s.Upkeep(0)
	if used := s.Views.Used(); used > budget {
		t.Errorf("after the upkeep, %d of %d bytes are used", used, budget)
	}
}
