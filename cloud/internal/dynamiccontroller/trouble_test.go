package dynamiccontroller

import (
	"context"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const unsynced = "unsynced_informers"

func always(*http.Request) bool { return true }

func (r *rig) refuse(code int, retryAfter string, calls func(*http.Request) bool) {
	r.api.with(func() {
		r.api.answer = func(call *http.Request) (int, string) { return map[bool]int{true: code}[calls(call)], retryAfter }
	})
}

func (r *rig) slowLists(by time.Duration) {
	r.refuse(0, "", func(call *http.Request) bool {
		if !isWatch(call) {
			sleep(call.Context(), by)
		}
		return false
	})
}

func (r *rig) heal() { r.api.with(func() { r.api.answer, r.api.watchDelay = nil, 0 }) }

func (v *view) expectUnsynced(brief bool, text string) {
	v.rig.t.Helper()
	if told, refusal := v.told(); told == nil || refusal != nil || told.Brief != brief || !strings.Contains(told.Cause, text) {
		v.rig.t.Fatalf("the node has been told %+v and %v, want %q and brief: %t", told, refusal, text, brief)
	}
}

func TestRetryAfterIsSatOutWithNoCallAndNoEventIsLost(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.putMany(1, 100)
		v := r.named("s0").subscribe()
		r.pass(time.Second)
		v.expectFrames("Snapshot Chunk Commit Live")
		r.refuse(http.StatusTooManyRequests, "30", isWatch)
		r.pass(8 * time.Second)
		r.heal()
		v.expectUnsynced(true, "asked it to wait")
		r.expectMetric(unsynced, 1, "throttled", "secrets")

		calls := r.api.count()
		r.putMany(1, 101)
		r.putMany(1, 102)
		r.named("other").subscribe()
		version, viewable := r.center.Settle(context.Background(), 0, Write{Scope: must(selector.Parse(v.request.Scope))})
		r.pass(28 * time.Second)
		if made := r.api.count() - calls; made != 0 || version != 0 || !viewable {
			t.Errorf("the cloud has made %d calls, and settles a write at %d (%t)", made, version, viewable)
		}
		r.pass(5 * time.Second)
		v.expectFrames("Refusal Unsynced Patch Patch Live")
		r.expectMetric(unsynced, 0)
		r.expectMetric("relists_total", 0)
	})
}

func TestShortWaitGoesUnnoticed(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.refuse(http.StatusTooManyRequests, "1", always)
		time.AfterFunc(time.Second/2, r.heal)
		v := r.named("s0").subscribe()
		r.pass(8500 * time.Millisecond)
		r.refuse(http.StatusTooManyRequests, "1", isWatch)
		r.pass(time.Second)
		r.heal()
		r.pass(time.Minute)
		v.expectFrames("Snapshot Commit Live")
	})
}

func TestNodesAreToldOfEachTroubleAndCatchUpAfterIt(t *testing.T) {
	for _, c := range []struct {
		cause, text string
		begin       func(*rig)
		old         protocol.Reason
	}{
		{"forbidden", "needs permission to list and watch secrets", func(r *rig) { r.refuse(http.StatusForbidden, "", isWatch) }, protocol.CloudForbidden},
		{"failing", "fails to list or watch", func(r *rig) { r.refuse(http.StatusInternalServerError, "", always) }, protocol.Unavailable},
		{"failing", "fails to list or watch", func(r *rig) { r.refuse(http.StatusOK, "", isWatch) }, protocol.Unavailable},
		{"throttled", "asked it to wait", func(r *rig) { r.refuse(http.StatusTooManyRequests, "", isWatch) }, protocol.Unavailable},
		{"stuck", "does not end", func(r *rig) { r.api.with(func() { r.api.watchDelay = time.Hour }) }, protocol.Unavailable},
	} {
		t.Run(c.cause, func(t *testing.T) {
			inBubble(t, func(r *rig) {
				patient, old := r.newView("", "").subscribe(), r.newView("", "")
				old.request.Patient = false
				r.pass(time.Second)
				c.begin(r)
				r.pass(2 * time.Minute)
				r.putMany(2, 100)
				calls := r.api.count()
				r.pass(time.Minute)
				if made := r.api.count() - calls; made > 100 {
					t.Errorf("the cloud makes %d calls a minute", made)
				}
				patient.expectUnsynced(false, c.text)
				r.expectMetric(unsynced, 1, c.cause, "secrets")
				old.subscribe()
				r.pass(2 * time.Second)
				if _, refusal := old.told(); !c.old.Is(refusal) {
					t.Errorf("a node of the first release gets %+v", refusal)
				}
				r.heal()
				r.pass(20 * time.Second)
				patient.expectCurrent()
				r.expectMetric(unsynced, 0)
			})
		})
	}
}

func TestBodiesThatCannotBeListedAreATroubleOfTheirViewsAlone(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.putMany(2, 100)
		first := r.named("s0").subscribe()
		r.pass(time.Second)
		r.refuse(http.StatusForbidden, "", func(call *http.Request) bool { return !isWatch(call) })
		second := r.named("s1").subscribe()
		r.pass(time.Minute)
		second.expectFrames("Snapshot Unsynced")
		second.expectUnsynced(false, "needs permission")
		r.expectMetric(unsynced, 1, "forbidden", "secrets")
		r.putMany(1, 101)
		r.pass(time.Second)
		first.expectCurrent()
		r.heal()
		r.pass(lastRetry)
		second.expectCurrent()
		r.expectMetric(unsynced, 0)
	})
}

func TestSmallViewGetsAStateOfItsOwnWhileTheFirstListTakesLong(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.api.put(secret{name: "large", label: "x", size: maxSeed})
		r.api.put(secret{name: "small"})
		r.refuse(0, "", func(call *http.Request) bool {
			if call.URL.RawQuery == "limit=100" {
				sleep(call.Context(), 30*time.Second)
			}
			return false
		})
		small, large := r.named("small").subscribe(), r.newView("l=x", "").subscribe()
		r.pass(seedAfter + time.Second)
		small.expectFrames("Snapshot Chunk Commit Unsynced")
		r.pass(30 * time.Second)
		small.expectCurrent()
		// The first Live says how old the state is, and the second that this is over.
		large.expectFrames("Snapshot Offer Chunk Commit Live Live")
	})
}

func (v *view) poll() {
	v.rig.mu.Lock()
	defer v.rig.mu.Unlock()
	v.send(&protocol.Poll{})
}

func TestUnsyncedViewThatPollsGetsAListOfItsOwnAfterTheBriefWait(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.putMany(2, 100)
		polling, silent := r.named("s0").subscribe(), r.named("s1").subscribe()
		r.pass(time.Second)
		r.api.with(func() { r.api.watchDelay = time.Hour })
		r.pass(30 * time.Second)
		polling.expectUnsynced(true, "does not end")
		polling.expectFrames("Snapshot Chunk Commit Live Live Refusal Unsynced")
		r.putMany(2, 101)
		polling.poll()
		r.pass(time.Second)
		polling.expectFrames("")
		r.pass(12 * time.Second)
		polling.expectFrames("Unsynced Snapshot Chunk Commit Unsynced")
		r.pass(relistPause)
		for range 2 {
			r.putMany(2, 102)
			polling.poll()
			r.pass(time.Second)
		}
		polling.expectFrames("Snapshot Chunk Commit Unsynced")
		r.pass(relistPause)
		polling.expectFrames("Snapshot Chunk Commit Unsynced")
		silent.expectFrames("Snapshot Chunk Commit Live Live Refusal Unsynced Unsynced")
		r.heal()
		r.pass(time.Minute)
		polling.expectCurrent()
		silent.expectCurrent()
	})
}

func TestListForAPollIsTriedAgainEverMoreRarely(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.putMany(1, 100)
		v := r.named("s0").subscribe()
		r.pass(time.Second)
		var own atomic.Int64
		r.refuse(http.StatusInternalServerError, "", func(call *http.Request) bool {
			if call.URL.Query().Get("fieldSelector") != "metadata.name=s0" {
				return isWatch(call)
			}
			own.Add(1)
			return true
		})
		r.pass(time.Minute)
		r.putMany(1, 101)
		v.poll()
		r.pass(10 * time.Minute)
		if made := own.Load(); made < 2 || made > 8 {
			t.Errorf("the cloud has made %d lists for the view", made)
		}
		r.refuse(http.StatusInternalServerError, "", isWatch)
		r.pass(longestRelistPause)
		v.expectFrames("Snapshot Chunk Commit Live Refusal Unsynced Unsynced Snapshot Chunk Commit Unsynced")
		r.heal()
		r.pass(time.Minute)
		v.expectCurrent()
	})
}

func TestResourceThatIsGoneIsRefusedAndItsSlotFreed(t *testing.T) {
	inBubble(t, func(r *rig) {
		v := r.newView("", "").subscribe()
		r.pass(time.Second)
		r.refuse(http.StatusNotFound, "", always)
		r.pass(10 * time.Second)
		if _, refusal := v.told(); !protocol.NotFound.Is(refusal) {
			t.Errorf("the node gets %+v", refusal)
		}
		r.expectMetric("informers", 0)
		r.expectMetric("listeners", 0)
		r.heal()
		v.subscribe()
		r.pass(time.Second)
		v.expectCurrent()
		v.close()
		r.pass(idleTime + time.Second)
		r.expectMetric("informers", 0)
	})
}

func TestInspectionKeepsNoBodyAndShowsNothingOfAResourceInTrouble(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.center.Inspect(secretsGVR, "n")
		r.pass(time.Second)
		version := r.api.put(secret{name: "a"})
		r.pass(time.Second)
		seen := r.center.Peek(secretsGVR, "n")
		if found := seen.Find("n/a"); found == nil || found.UID != "uid-a" || seen.Find("n/b") != nil || seen.LastChange() != version {
			t.Errorf("it shows %+v, last changed at %d", found, seen.LastChange())
		}
		r.expectKept("")
		r.refuse(http.StatusForbidden, "", always)
		r.pass(10 * time.Second)
		if seen := r.center.Inspect(secretsGVR, "n"); seen.Find("n/a") != nil || seen.LastChange() != 0 {
			t.Error("it shows what may be out of date")
		}
		r.expectMetric(unsynced, 0)
	})
}

func TestDeletionIsSettledOnlyWhenTheListenersHaveIt(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.putMany(1, 100)
		v := r.named("s0").subscribe()
		r.pass(time.Second)
		r.api.with(func() { r.api.watchDelay = time.Second })
		deleted := r.api.remove("s0")
		if version, _ := r.center.Settle(context.Background(), v.address.Session, Write{Scope: must(selector.Parse(v.request.Scope)), UID: "uid-s0"}); version != deleted {
			t.Errorf("it is settled at %d, want %d", version, deleted)
		}
		v.expectFrames("Snapshot Chunk Commit Live Remove Progress")
	})
}
