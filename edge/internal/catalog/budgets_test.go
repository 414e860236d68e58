package catalog

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

func by(caller, scope string) Query { return Query{Scope: nodetest.Scope(scope), Caller: caller} }

func (r *rig) selecting(caller, namespace, labels string) Query {
	r.t.Helper()
	scope, err := selector.Parse(protocol.Scope{Version: "v1", Resource: "pods", Namespace: namespace, Labels: labels})
	if err != nil {
		r.t.Fatal(err)
	}
	return Query{Scope: scope, Caller: caller}
}

// watch keeps a reader open until the test ends.
func (r *rig) watch(q Query) *Reader {
	r.t.Helper()
	q.Watch = true
	reader, err := r.Open(r.t.Context(), q)
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(reader.Close)
	// What follows comes later.
	time.Sleep(time.Second)
	return reader
}

// fill writes pods named 0, 1 and so on.
func (r *rig) fill(namespace string, count, size int) {
	for i := range count {
		r.Put(fmt.Sprint(namespace, "/", i), size)
	}
	synctest.Wait()
}

func (r *rig) expectCount(q Query, want int) {
	r.t.Helper()
	if got, err := r.listAs(q); err != nil || len(got) != want {
		r.t.Fatalf("%s has %d pods and %v, want %d", q.Scope, len(got), err, want)
	}
}

// listOrForward fails unless the node answers, or leaves the read to the apiserver.
func (r *rig) listOrForward(q Query) {
	r.t.Helper()
	_, err := r.listAs(q)
	if _, forwarded := errors.AsType[*NotHeld](err); err != nil && !forwarded {
		r.t.Fatal(err)
	}
}

// longSelector has about 50 bytes a term.
func longSelector(number, terms int) string {
	var text strings.Builder
	fmt.Fprint(&text, "n=", number)
	for i := range terms {
		fmt.Fprintf(&text, ",%s-%d!=value", strings.Repeat("k", 40), i)
	}
	return text.String()
}

func TestLongSelectorsStayInTheMemoryBudgetAndCostOthersNoView(t *testing.T) {
	const budget = 1 << 20
	for _, terms := range []int{10, 100, 1000} {
		withBudgets(t, budgets{memory: budget}, func(t *testing.T, r *rig) {
			r.Put("dormant/x", 10)
			r.expectCount(by("modest", "dormant"), 1)
			idle()
			r.watch(by("modest", "watched"))
			for i := range 40 {
				r.listOrForward(r.selecting("greedy", "other", longSelector(i, terms)))
			}
			if indexes := r.options.Memory.Indexes; indexes.Used() > indexes.Limit {
				t.Errorf("with %d terms, the indexes take %d bytes of %d", terms, indexes.Used(), indexes.Limit)
			}
			r.fill("watched", 1, 10)
			r.Cut()
			r.expectCount(by("modest", "watched"), 1)
			r.expectCount(by("modest", "dormant"), 1)
		})
	}
}

func TestWatchedViewGrowsAtTheCostOfAGreedierCaller(t *testing.T) {
	whole := func(r *rig) { r.expectCount(by("greedy", "large"), 6) }
	for name, appetite := range map[string]func(*rig){
		"one list":      whole,
		"a later watch": func(r *rig) { r.watch(by("greedy", "large")) },
		"many gets": func(r *rig) {
			for i := range 6 {
				r.expectCount(by("greedy", fmt.Sprint("large/", i)), 1)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			withCatalog(t, func(_ *testing.T, r *rig) {
				r.fill("kept", 3, 100_000)
				r.fill("large", 6, 100_000)
				r.watch(by("modest", "kept"))
				appetite(r)
				r.Put("kept/new", 100_000)
				synctest.Wait()
				r.Cut()
				r.expectCount(by("modest", "kept"), 4)
			})
		})
	}
}

func TestGreediestWatcherGrowsAtNoOtherCallersCost(t *testing.T) {
	withCatalog(t, func(_ *testing.T, r *rig) {
		r.fill("kept", 3, 100_000)
		r.fill("large", 6, 100_000)
		r.watch(by("greedy", "large"))
		r.expectCount(by("modest", "kept"), 3)
		r.Put("large/new", 100_000)
		synctest.Wait()
		r.Cut()
		r.expectCount(by("modest", "kept"), 3)
	})
}

func TestOfflineWatchWhoseCopyDoesNotFitIsServedAndEvictsNothing(t *testing.T) {
	withBudgets(t, budgets{disk: 400_000}, func(t *testing.T, r *rig) {
		r.fill("many", 100, 3000)
		r.fill("one", 1, 48_000)
		r.mustList("one")
		r.mustList("many")
		idle()
		r.Cut()
		if got := r.watch(r.selecting("reader", "many", "!absent")).Snapshot().Len(); got != 100 {
			t.Errorf("the watch begins with %d pods", got)
		}
		r.expectCount(by("reader", "many"), 100)
		r.expectCount(by("reader", "one"), 1)
	})
}

func TestViewsWhoseIndexesDoNotFitTogetherAreServedInTurnOffline(t *testing.T) {
	withBudgets(t, budgets{disk: 8 << 20, memory: 1 << 20}, func(_ *testing.T, r *rig) {
		for _, namespace := range []string{"a", "b"} {
			for i := range 15 {
				r.PutLabelled(fmt.Sprint(namespace, "/", i), 10, 270)
			}
			r.expectCount(by(namespace, namespace), 15)
			idle()
		}
		r.Cut()
		for _, namespace := range []string{"a", "b", "a"} {
			r.expectCount(by(namespace, namespace), 15)
		}
	})
}

func TestAbsentNamesEvictNoViewThatHoldsSomething(t *testing.T) {
	for _, namespace := range []string{"other", "kept"} {
		withBudgets(t, budgets{memory: 256 << 10}, func(_ *testing.T, r *rig) {
			r.Put("kept/x", 10)
			kept := r.selecting("modest", "kept", "!absent")
			r.expectCount(kept, 1)
			idle()
			r.Put("elsewhere/x", 10)
			for i := range 50 {
				q := by("greedy", fmt.Sprint(namespace, "/absent-", i))
				q.Get = true
				r.expectCount(q, 0)
			}
			r.Cut()
			r.expectCount(kept, 1)
		})
	}
}

func (r *rig) expectFilesWithin(budget int64) {
	r.t.Helper()
	r.options.Store.Close()
	file, err := os.Stat(r.path)
	if err != nil {
		r.t.Fatal(err)
	}
	if file.Size() > 3*budget {
		r.t.Errorf("the database takes %d bytes on a budget of %d", file.Size(), budget)
	}
}

func TestLabelsOfASharedObjectCountAgainstTheDiskBudget(t *testing.T) {
	const budget = 300_000
	withBudgets(t, budgets{disk: budget}, func(_ *testing.T, r *rig) {
		r.PutLabelled("a/x", 10, 1000)
		for i := range 30 {
			r.listOrForward(r.selecting("greedy", "a", fmt.Sprint("label-", i)))
		}
		r.expectFilesWithin(budget)
	})
}

func TestLongSelectorsCountAgainstTheDiskBudget(t *testing.T) {
	const budget = 100_000
	withBudgets(t, budgets{disk: budget}, func(_ *testing.T, r *rig) {
		for i := range 20 {
			r.listOrForward(r.selecting("greedy", "a", longSelector(i, 500)))
		}
		r.expectFilesWithin(budget)
	})
}

func TestLogsReturnToTheirShareAfterABurst(t *testing.T) {
	withBudgets(t, budgets{disk: 16 << 20, memory: 1 << 20}, func(t *testing.T, r *rig) {
		r.watch(by("reader", "a"))
		for range 40 {
			r.PutLabelled("a/x", 10, 500)
			synctest.Wait()
		}
		time.Sleep(3 * tidyEvery)
		if used := r.options.Memory.Used(); used > 1<<20 {
			t.Errorf("%d bytes are counted", used)
		}
		// Each trim takes only a part of the excess.
		time.Sleep(30 * time.Second)
		if logs := r.options.Memory.Logs; logs.Used() > logs.Limit {
			t.Errorf("the logs take %d bytes of %d", logs.Used(), logs.Limit)
		}
	})
}

func TestViewThatCannotFitEvictsNoViewWhoseBodiesItShares(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.fill("a", 3, diskBudget*2/5)
		r.mustList("a/0")
		r.mustList("a/1")
		idle()
		if _, err := r.list("a"); !errors.Is(err, store.ErrOverBudget) {
			t.Fatalf("the wide list ended with %v", err)
		}
		r.Cut()
		r.expectCount(by("reader", "a/0"), 1)
		r.expectCount(by("reader", "a/1"), 1)
	})
}
