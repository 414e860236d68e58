package source

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/edge/internal/catalog"
)

// fill writes pods named 0, 1 and so on, and returns the last version.
func (r *rig) fill(namespace string, count, size int) (version uint64) {
	for i := range count {
		version = r.Put(fmt.Sprint(namespace, "/", i), size)
		synctest.Wait()
	}
	return version
}

func (r *rig) expectOffline(scope string, want int) {
	r.t.Helper()
	r.Cut()
	if items, _ := r.list(readOf(scope)); len(items) != want {
		r.t.Errorf("offline %q has %v, want %d pods", scope, items, want)
	}
}

// stalled is a client that takes nothing until it is resumed or its watch ends.
type stalled struct {
	client
	ended   <-chan struct{}
	resumed chan struct{}
}

func (s *stalled) Send(e Event) error {
	select {
	case <-s.resumed:
	case <-s.ended:
		return context.Canceled
	}
	if _, err := e.Item.JSON(); err != nil {
		return err
	}
	return s.client.Send(e)
}

func (r *rig) stall(read *Read) *stalled {
	r.t.Helper()
	s := &stalled{ended: r.t.Context().Done(), resumed: make(chan struct{})}
	answer, err := r.Watch(r.t.Context(), read)
	if err != nil || answer.Events == nil {
		r.t.Fatalf("the node does not answer: %v", err)
	}
	r.running.Go(func() {
		defer answer.Close()
		fmt.Fprint(s, "the end: ", answer.Events(r.t.Context(), s))
	})
	synctest.Wait()
	return s
}

func resuming(caller, scope string, from uint64) *Read {
	read := readOf(scope)
	read.Caller, read.Request.Client, read.Version = caller, caller, from
	return read
}

func TestViewThatHasNoRoomForOldAndNewBodiesComesBackAfterTheCatchUp(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		r.fill("a", 6, 100_000)
		c := r.watch("a", 0)
		r.Cut()
		r.fill("a", 6, 100_000)
		r.Connect()
		time.Sleep(10 * time.Second)
		synctest.Wait()
		if got := cacheOf(t, c); got["a/5"] != 22 || r.Views.Health() != nil {
			t.Errorf("the watcher has %v, and the health is %v", got, r.Views.Health())
		}
		r.expectOffline("a", 6)
	})
}

func TestGuestGetsAViewOfItsOwnWhenTheWiderOneIsGivenUp(t *testing.T) {
	withRouter(t, func(_ *testing.T, r *rig) {
		from := r.fill("modest", 3, 100_000)
		r.watch("", 0)
		c := r.watchAs(resuming("modest", "modest", from))
		r.fill("large", 8, 100_000)
		r.Put("modest/new", 10)
		r.expect(c, "ADDED modest/new@22, ")
		r.expectOffline("modest", 4)
	})
}

func TestRenewedWatchKeepsHealthFailingAndGetsItsViewBackOnceThatFits(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		r.fill("a", 3, 100_000)
		renew := func(from uint64) {
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
			defer cancel()
			answer, err := r.Watch(ctx, resuming("informer", "a", from))
			if err != nil || answer.Events == nil {
				t.Fatalf("the node does not answer: %v", err)
			}
			defer answer.Close()
			if err := answer.Events(ctx, &client{}); ctx.Err() == nil {
				t.Fatalf("the watch ends with %v", err)
			}
		}
		r.list(readOf("a"))
		outgrown := r.Put("a/large", diskBudget)
		synctest.Wait()
		for range 3 {
			renew(outgrown)
			if r.Views.Health() == nil {
				t.Fatal("the node is healthy without the view")
			}
		}
		renew(r.Delete("a/large"))
		if err := r.Views.Health(); err != nil {
			t.Error(err)
		}
		r.expectOffline("a", 3)
	})
}

func TestStalledCallerHoldsUpNoOtherCallersForwardedWatch(t *testing.T) {
	withRouter(t, func(_ *testing.T, r *rig) {
		from := r.Put("a/large", diskBudget)
		r.Put("a/x", 2*smallEvent)
		for range 10 {
			r.stall(resuming("stalled", "a", from))
		}
		r.expect(r.watchAs(resuming("other", "a", from)), "ADDED a/x@12, ")
	})
}

func TestWatchesAtTheApiserverHaveABoundOfTheirOwn(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		from := r.Put("a/x", 10)
		r.Put("a/x", 10)
		r.list(readOf("a"))
		tables := func(caller string) *Read {
			read := resuming(caller, "a", from)
			read.Form = Table
			return read
		}
		for range maxWatchesEach {
			r.stall(tables("greedy"))
		}
		if _, err := r.Upstream.Watch(t.Context(), tables("greedy")); !errors.Is(err, ErrBusy) {
			t.Errorf("one more watch gets %v", err)
		}
		answer, err := r.Upstream.Get(t.Context(), tables("greedy"))
		if err != nil {
			t.Fatalf("a get of that caller's gets %v", err)
		}
		answer.Close()
		if got := r.watchAs(tables("other")).String(); !strings.HasPrefix(got, "MODIFIED {") {
			t.Errorf("another caller gets %q", got)
		}
		// The node renders what the apiserver may not be asked for.
		beyond := tables("greedy")
		beyond.Version++
		c := r.watchAs(beyond)
		r.Put("a/y", 10)
		r.expect(c, "ADDED a/y@13, ")
	})
}

func TestWatchWhoseBodiesHaveLeftTheNodeGoesOnAtTheApiserver(t *testing.T) {
	withMemory(t, 1<<20, func(_ *testing.T, r *rig) {
		from := r.Put("a/x", 100_000)
		r.watch("a", 0)
		late := r.stall(resuming("late", "a", from))
		var want strings.Builder
		for range 8 {
			fmt.Fprintf(&want, "MODIFIED a/x@%d, ", r.Put("a/x", 100_000))
			synctest.Wait()
		}
		r.store.Upkeep(0)
		close(late.resumed)
		r.expect(&late.client, want.String())
	})
}

func TestWatcherThatIsBehindWhenItsViewIsGivenUpMissesNothing(t *testing.T) {
	withMemory(t, 1<<20, func(_ *testing.T, r *rig) {
		_, empty := r.list(readOf("a"))
		late := r.stall(resuming("late", "a", empty.Version))
		var want strings.Builder
		for i := range 15 {
			fmt.Fprintf(&want, "ADDED a/%d@%d, ", i, r.Put(fmt.Sprint("a/", i), 100_000))
			synctest.Wait()
		}
		r.fill("b", 8, 100_000)
		r.list(readOf("b"))
		time.Sleep(time.Minute)
		close(late.resumed)
		r.expect(&late.client, want.String())
	})
}

func TestWatchFromNowFetchesNoLargeCollection(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		r.fill("a", 5, 100_000)
		answer, err := r.Watch(t.Context(), readOf("a"))
		if err != nil {
			t.Fatal(err)
		}
		defer answer.Close()
		synctest.Wait()
		if r.Sent() != 0 {
			t.Errorf("%d pods were sent", r.Sent())
		}
	})
}

func TestListOfAPastVersionPaysForNoLargeCatchUp(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		past := readOf("a")
		past.Version, past.Exact = r.Put("a/0", 10), true
		r.Put("a/0", 10)
		r.list(readOf("a"))
		time.Sleep(2 * idleTime)
		r.fill("a", 5, 100_000)
		answer, err := r.List(t.Context(), past)
		if err != nil {
			t.Fatal(err)
		}
		defer answer.Close()
		synctest.Wait()
		if answer.Response == nil || r.Sent() != 1 {
			t.Errorf("forwarded is %t, and %d pods were sent", answer.Response != nil, r.Sent())
		}
	})
}

func TestViewThatWasPassedOverForLackOfMemoryGivesNoOlderStateOffline(t *testing.T) {
	t.Run("list", func(t *testing.T) { expectNoOlderStateAfterAForwardedList(t, 0) })
	t.Run("page", func(t *testing.T) { expectNoOlderStateAfterAForwardedList(t, 500) })
}

func expectNoOlderStateAfterAForwardedList(t *testing.T, limit int64) {
	withMemory(t, 256<<10, func(t *testing.T, r *rig) {
		// Each index fits, but not both.
		for _, namespace := range []string{"a", "b"} {
			r.PutLabelled(namespace+"/x", 10, 1000)
			r.list(readOf(namespace))
			time.Sleep(2 * idleTime)
		}
		watch, err := r.Watch(t.Context(), readOf("a"))
		if err != nil {
			t.Fatal(err)
		}
		r.PutLabelled("b/x", 10, 1000)
		read := readOf("b")
		read.Limit = limit
		forwarded, err := r.List(t.Context(), read)
		if err != nil || forwarded.Response == nil {
			t.Fatalf("the list is not forwarded: %v", err)
		}
		forwarded.Close()
		watch.Close()
		r.Cut()
		time.Sleep(2 * idleTime)
		if answer, err := r.List(t.Context(), readOf("b")); !errors.Is(err, catalog.ErrBehind) {
			t.Errorf("got %+v and %v", answer, err)
		}
	})
}
