package catalog

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

func TestWritesKeepTheViewOfTheirNameServedAndSpendNoRefreshBudget(t *testing.T) {
	withBudgets(t, budgets{refresh: 16 << 10}, func(t *testing.T, r *rig) {
		version, left := r.Put("a/own", 400), r.refreshes.left()
		r.mustList("a/own")
		idle()
		for range 40 {
			var err error
			if version, err = r.write("a/own", 400); err != nil {
				t.Fatal(err)
			}
		}
		r.Cut()
		if got := r.mustList("a/own")["a/own"]; got != version || r.refreshes.left() < left {
			t.Errorf("got version %d, want %d; %d of %d bytes are left for refreshes", got, version, r.refreshes.left(), left)
		}
	})
}

func TestDeletingACollectionLeavesOtherNamesServed(t *testing.T) {
	const names = 40
	withCatalog(t, func(t *testing.T, r *rig) {
		r.fill("a", names, 100)
		for i := range names {
			r.mustList(fmt.Sprint("a/", i))
		}
		idle()
		r.Put("a/finished", 10)
		deleted := protocol.Written{Scope: nodetest.Scope("a").Scope(), Version: r.Delete("a/finished")}
		if err := r.Written(t.Context(), []protocol.Written{deleted}, 0); err != nil {
			t.Fatal(err)
		}
		r.Cut()
		for i := range names {
			r.expectCount(by("reader", fmt.Sprint("a/", i)), 1)
		}
	})
}

func TestDeletedSecretLeavesADormantViewOfTheOtherForm(t *testing.T) {
	secrets, err := selector.Parse(protocol.Scope{Version: "v1", Resource: "secrets", Namespace: "a"})
	if err != nil {
		t.Fatal(err)
	}
	for name, metadata := range map[string]bool{"metadata": true, "whole objects": false} {
		t.Run(name, func(t *testing.T) {
			withCatalog(t, func(t *testing.T, r *rig) {
				r.Put("a/x", 10)
				r.expectCount(Query{Scope: secrets, Metadata: metadata}, 1)
				idle()
				r.watch(Query{Scope: secrets, Metadata: !metadata})
				if views := r.Describe(); len(views) != 2 {
					t.Fatalf("want a view of each form, got %+v", views)
				}
				r.Delete("a/x")
				time.Sleep(3 * tidyEvery)
				for _, v := range r.Describe() {
					if v.Objects != 0 {
						t.Errorf("the Secret is still in %+v", v)
					}
				}
			})
		})
	}
}

// watchInsideAGap cuts the link, and opens a watch from a version that its own view has jumped over and that the view of all has.
func (r *rig) watchInsideAGap(t *testing.T) (reader *Reader, from uint64) {
	t.Helper()
	r.Put("a/x", 10)
	r.mustList("a")
	idle()
	from = r.Put("b/y", 10)
	r.mustList("")
	idle()
	r.Put("b/y", 10)
	own := r.index.find(nodetest.Scope("a"), false)
	// A wider view would hand its own history down.
	wider := r.index.find(nodetest.Scope(""), false)
	r.index.remove(wider)
	r.mustList("a")
	r.index.obtain(wider.scope, false, func() *view { return wider })
	r.Cut()
	idle()
	own.replica.Unload()

	reader, err := r.Open(t.Context(), Query{Scope: own.scope, Caller: "reader", Watch: true, From: from})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(reader.Close)
	return reader, from
}

func TestWatchInsideAnUnloadedViewsGapGetsTheWiderViewThatHasItsVersion(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		if reader, from := r.watchInsideAGap(t); !reader.Snapshot().Resumes(from) {
			t.Errorf("it got the view of %s, which does not have version %d", reader.view.scope, from)
		}
	})
}

func TestWiderViewThatAWatchNeedsStaysAwakeUntilItHasCaughtUp(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		reader, from := r.watchInsideAGap(t)
		idle()
		idle()
		r.Connect()
		time.Sleep(time.Second)
		if at := reader.view.replica.Version(); at <= from {
			t.Errorf("it is still at %d", at)
		}
		idle()
		if r.lifeOf("") != dormant {
			t.Error("the watch keeps it awake after that")
		}
	})
}

func TestViewWithoutAnObjectShowsItGoneOnABusyLinkOnlyAfterARemoval(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.fill("a", 2, 10)
		r.watch(by("reader", "a"))
		r.Backlog(time.Minute)
		absent := Sighting{Scope: nodetest.Scope("a/absent"), UID: "absent", At: time.Now()}
		time.Sleep(time.Second)
		r.fill("a", 2, 10)
		if r.Gone(absent) {
			t.Error("an object whose event may be on its way counts as gone")
		}
		r.Delete("a/0")
		synctest.Wait()
		if !r.Gone(absent) || r.Gone(Sighting{Scope: nodetest.Scope("a/1"), UID: "a/1", At: absent.At}) {
			t.Error("after a removal, the absent object must count as gone, and no other")
		}
	})
}

func TestViewOfANameInAllNamespacesBorrowsFromNoneOfThem(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		scope, err := selector.Parse(protocol.Scope{Version: "v1", Resource: "pods", Fields: "metadata.name=x"})
		if err != nil {
			t.Fatal(err)
		}
		everywhere := Query{Scope: scope, Caller: "reader"}
		r.Put("a/x", 10)
		r.Put("b/x", 10)
		if _, err := r.listAs(everywhere); err != nil {
			t.Fatal(err)
		}
		idle()
		r.mustList("a")
		version, err := r.write("a/x", 10)
		if err != nil {
			t.Fatal(err)
		}
		r.Cut()
		if got, err := r.listAs(everywhere); err != nil || len(got) != 2 || got["a/x"] != version {
			t.Errorf("got %v, %v; want a/x at %d, and b/x", got, err, version)
		}
	})
}
