package dynamiccontroller

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

func (r *rig) putMany(count, size int) {
	for i := range count {
		r.api.put(secret{name: fmt.Sprint("s", i), size: size})
	}
}

func TestOnlyWantedBodiesAreKeptAndOnlyForAWhile(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.putMany(4, 100)
		r.api.put(secret{name: "labelled", label: "x"})
		stays, leaves, metadata := r.named("s0").subscribe(), r.named("s1"), r.newView("l=x", "")
		r.pass(time.Second)
		r.expectKept("s0")

		metadata.request.Metadata = true
		metadata.subscribe()
		leaves.subscribe()
		r.pass(time.Second)
		r.putMany(4, 200)
		r.pass(time.Second)
		r.expectKept("labelled(metadata) s0 s1")
		stays.expectFrames("Snapshot Chunk Commit Live Patch")
		leaves.expectFrames("Snapshot Chunk Commit Live Patch")

		// A node that is back soon has each event that it missed.
		leaves.close()
		r.putMany(4, 300)
		r.pass(idleTime / 2)
		leaves.subscribe()
		r.pass(time.Second)
		leaves.expectFrames("Patch Live")

		leaves.close()
		metadata.close()
		r.pass(idleTime + 2*sweepAfter)
		r.expectKept("s0")
		r.expectMetric("body_lists_total", 2)
		r.expectMetric("relists_total", 0)
	})
}

func TestHistoryHasPatchesInPlaceOfLargeBodiesAndStillReplays(t *testing.T) {
	inBubble(t, func(r *rig) {
		v := r.named("s0").subscribe()
		r.pass(time.Second)
		v.close()
		for i := range 4 {
			r.putMany(1, largeBody+i)
		}
		r.pass(time.Second)
		v.subscribe()
		r.pass(time.Second)
		v.expectFrames("Snapshot Commit Live Put Patch Patch Patch Live")
		h := r.center.readyHandler(collection.Target{GVR: secretsGVR})
		if err := h.do(func() {
			if h.history.bytes > 2*largeBody {
				t.Errorf("the history has %d bytes, and needs only the first body", h.history.bytes)
			}
		}); err != nil {
			t.Error(err)
		}
	})
}

func TestNothingIsFetchedForAViewThatTheNodeDeclines(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.putMany(10, 1<<20)
		r.named("s0").subscribe()
		r.pass(time.Second)
		glance := r.newView("", "")
		glance.declines, glance.request.MaxReplay = true, 200
		glance.subscribe()
		r.pass(2 * sweepAfter)
		glance.expectFrames("Snapshot Offer")
		r.expectKept("s0")
		r.expectMetric("body_lists_total", 0)
	})
}

func TestOnlySoMuchIsKeptForAViewThatMayBeDeclined(t *testing.T) {
	api, wants, shape := newAPIServer(), newWants(idleTime), newShape(secrets)
	scope := protocol.Scope{Version: "v1", Resource: "secrets"}
	for _, name := range []string{"a", "b", "c"} {
		api.put(secret{name: name, size: 1000})
	}
	wants.reshape(shape)
	want := wants.hold(must(selector.Parse(scope)), wholeObjects, 2500)
	kept := func() (all []bool) {
		for _, object := range api.selected(scope, api.version) {
			all = append(all, wants.admit(shape.entryOf(object))[wholeObjects])
		}
		return all
	}
	tentatively := kept()
	wants.makeFirm(want)
	if got := fmt.Sprint(tentatively, kept()); got != "[true true false] [true true true]" {
		t.Errorf("kept are %s", got)
	}
}

func TestFleetThatHasItsViewsWaitsForNoBodyAndSharesAFewLists(t *testing.T) {
	inBubble(t, func(r *rig) {
		const nodes = 150
		r.putMany(nodes, 100)
		var fleet []*view
		for i := range nodes {
			fleet = append(fleet, r.named(fmt.Sprint("s", i)).subscribe())
		}
		r.pass(time.Second)
		for _, v := range fleet[1:] {
			v.close()
			v.expectFrames("Snapshot Chunk Commit Live")
		}
		r.pass(idleTime + 2*sweepAfter)
		r.expectKept("s0")
		before, _ := r.metric("body_lists_total")
		for _, v := range fleet[1:] {
			v.subscribe()
		}
		r.pass(time.Second)
		if lists, _ := r.metric("body_lists_total"); lists-before > 3 {
			t.Errorf("they took %v lists", lists-before)
		}
		r.putMany(nodes, 101)
		r.pass(time.Second)
		for _, v := range fleet[1:] {
			v.expectFrames("Live Patch")
		}
	})
}

func TestObjectThatReadsDifferentlyReachesThoseWhoHaveIt(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.putMany(2, 100)
		first, second := r.named("s0"), r.newView("", "")
		first.reread, second.reread = true, true
		first.subscribe()
		r.pass(time.Second)
		r.api.with(func() { r.api.release = "2" })
		second.subscribe()
		r.pass(time.Second)
		first.expectCurrent()
		second.expectCurrent()
		r.expectMetric("relists_total", 0)
	})
}

// The views check each state on the way.
func TestViewsPassOnlyThroughTheClustersStatesAndEndAtItsPresent(t *testing.T) {
	names, labels := []string{"a", "b", "c", "d", "e"}, []string{"x", "y"}
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			withRig(t, func(r *rig) {
				views := []*view{r.newView("", ""), r.newView("l=x", ""), r.newView("l!=x", "type=y"), r.newView("", "type=x"), r.named("a"), r.named("b")}
				for _, v := range views {
					v.request.Metadata = rapid.Bool().Draw(t, "metadata")
				}
				pick := func(from []string) string { return rapid.SampledFrom(from).Draw(t, "") }
				wait := func(most time.Duration) time.Duration {
					return time.Duration(rapid.Int64Range(0, int64(most)).Draw(t, "wait"))
				}
				someView := func() *view { return views[rapid.IntRange(0, len(views)-1).Draw(t, "view")] }
				put := func() {
					r.api.put(secret{pick(names), pick(labels), pick(labels), rapid.SampledFrom([]int{50, 50, largeBody}).Draw(t, "size")})
				}
				steps := []func(){
					put, put, put,
					func() { r.api.remove(pick(names)) },
					func() { someView().subscribe() },
					func() { someView().subscribe() },
					func() { someView().close() },
					func() { r.pass(wait(time.Second)) },
					func() { r.pass(wait(time.Second)) },
					func() { r.pass(wait(2 * idleTime)) },
					func() { r.api.with(func() { r.api.watchDelay = wait(time.Second) }) },
					func() { r.slowLists(wait(time.Second)) },
					func() { r.refuse(rapid.SampledFrom([]int{403, 410, 429, 500}).Draw(t, "code"), "3", isWatch) },
					func() { r.refuse(500, "", func(call *http.Request) bool { return !isWatch(call) }) },
				}
				for range 60 {
					steps[rapid.IntRange(0, len(steps)-1).Draw(t, "step")]()
				}
				r.heal()
				for _, v := range views {
					v.subscribe()
				}
				r.pass(time.Minute)
				for _, v := range views {
					v.expectCurrent()
				}
			})
		})
	})
}

func TestHistoryCountsTheLabelsOfObjectsThatNobodyWants(t *testing.T) {
	var h history
	labelled := &entry{labels: record.Labels(strings.Repeat("x", 1<<20))}
	for version := range uint64(100) {
		h.add(&event{version: version, old: labelled, new: labelled})
	}
	if held := len(h.events) * len(labelled.labels); held > historyBytes {
		t.Errorf("the history holds %d bytes of labels", held)
	}
}
