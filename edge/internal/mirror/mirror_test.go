package mirror

import (
	"database/sql"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

var x, y, z = nodetest.Pod("a/x", 1, 50), nodetest.Pod("a/y", 2, 100), nodetest.Pod("a/z", 3, 200)

func patch(from, to *record.Record) *protocol.Patch {
	return &protocol.Patch{Key: to.Key, Delta: protocol.Diff(from.JSON, to.JSON), Check: to.Digest.Check()}
}

func TestEventsThatPiledUpAreCommittedTogetherBeforeReadersSeeThem(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.catchUp(10, x, y)
		events, x11, x12 := r.watch(), nodetest.Pod("a/x", 11, 9), nodetest.Pod("a/x", 12, 9)
		r.shown = nil
		r.send(&protocol.Put{Object: x11.JSON}, patch(x11, x12), &protocol.Remove{Key: y.Key, Version: 13})
		r.holds(13, x12)
		expect(t, "shown at each commit", fmt.Sprint(r.shown), "[10]")
		expect(t, "events", events(), "MODIFIED a/x@11, MODIFIED a/x@12, DELETED a/y@13, ")
	})
}

func TestChangeThatTheDiskRefusesIsNeverShown(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.catchUp(10, x)
		events := r.watch()
		r.send(&protocol.Put{Object: nodetest.Pod("a/x", 11, int(r.options.Budget)).JSON})
		r.holds(10, x)
		expect(t, "events", events(), "")
		expect(t, "stopped for the budget", r.Status().Phase == Stopped && OverBudget(r.Status().Problem), true)
	})
}

func TestStagedChunksOutlastTheirStream(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.send(nodetest.Pods, &protocol.Snapshot{}, chunk(x), chunk(y))
		r.cut()
		expect(t, "version before the commit", r.replica.Version(), 0)
		expect(t, "staging", r.Status().Staging, true)
		expect(t, "pods sent on the second stream", r.catchUp(10, x, z), 1)
		r.store.Upkeep(0)
		expect(t, "the pod deleted meanwhile is on disk", r.store.Bodies.OnDisk(store.ObjectOf(y)), false)
	})
}

func TestOfferIsAcceptedOnlyIfItIsAffordableAndFits(t *testing.T) {
	for why, offer := range map[error]*protocol.Offer{
		nil:                  {Objects: 1, Bytes: 5000, Cost: 1000},
		ErrCostly:            {Objects: 1, Bytes: 5000, Cost: 1001},
		store.ErrOverBudget:  {Objects: 1, Bytes: 1 << 20},
		memory.ErrOverBudget: {Objects: 1 << 63, Bytes: 1},
	} {
		withMirror(t, func(t *testing.T, r *rig) {
			r.allowance.Store(1000)
			r.send(nodetest.Pods, &protocol.Snapshot{}, offer)
			s, stream, declined := r.Status(), r.stream.Load(), why != nil
			if !errors.Is(s.Problem, why) || errors.Is(s.Problem, ErrDeclined) != declined || stream.closed != declined || (len(stream.sent) == 0) != declined {
				t.Errorf("for %+v the mirror sends %v and is %+v", offer, stream.sent, s.State)
			}
		})
	}
}

func TestRemovalsOfOneVersionCommitTogether(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.catchUp(10, x, y, z)
		events := r.watch()
		r.send(&protocol.Remove{Key: x.Key, Version: 11, More: true})
		r.holds(10, x, y, z)
		expect(t, "version resumed from after a cut", r.cut().Version, 10)
		r.send(&protocol.Remove{Key: x.Key, Version: 11, More: true})
		r.send(&protocol.Remove{Key: y.Key, Version: 11, More: true}, &protocol.Progress{Version: 11})
		r.holds(11, z)
		r.send(&protocol.Remove{Key: z.Key, Version: 11})
		r.holds(11)
		expect(t, "events", events(), "DELETED a/x@11, DELETED a/y@11, DELETED a/z@11, ")
		expect(t, "restores and repairs", r.restores+r.repairs, 0)
	})
}

func TestObjectMadeAgainAfterAnOpenRemovalIsDeletedOnce(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.catchUp(10, x, y)
		events := r.watch()
		r.send(&protocol.Remove{Key: y.Key, Version: 11}, &protocol.Remove{Key: x.Key, Version: 12, More: true})
		r.send(&protocol.Put{Object: nodetest.Pod(x.Key, 13, 0).JSON})
		expect(t, "events", events(), "DELETED a/y@11, DELETED a/x@12, ADDED a/x@13, ")
	})
}

func TestProgressIsCommittedOnlyForWhoeverNeedsIt(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.catchUp(10, x)
		r.send(&protocol.Progress{Version: 20})
		r.holds(10, x)
		r.Want(15)
		synctest.Wait()
		r.holds(20, x)
		r.replica.Disk.Miss(protocol.Written{Scope: r.replica.Scope.Scope(), Version: 25})
		r.send(&protocol.Progress{Version: 30})
		r.holds(30, x)
		expect(t, "missed writes", len(r.replica.Disk.Record().Missed), 0)
	})
}

func TestCloudThatLacksARequiredVersionIsAskedAndThenSubscribedToAgain(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.catchUp(10, x)
		r.Require(20)
		synctest.Wait()
		expect(t, "frames sent", len(r.stream.Load().sent), 1)
		r.send(&protocol.Live{Version: 15, Digest: x.Digest})
		expect(t, "floor", r.next().Floor, 20)
	})
}

func TestLagHoldsTheViewsAgeBackUntilAReportWithoutIt(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.catchUp(10, x)
		time.Sleep(time.Minute)
		expect(t, "age while live", time.Since(r.CurrentAt()), 0)
		r.send(&protocol.Live{Version: 10, Digest: x.Digest, Lag: 30})
		time.Sleep(time.Minute)
		r.send(&protocol.Put{Object: nodetest.Pod(x.Key, 11, 0).JSON})
		expect(t, "age with lag", time.Since(r.CurrentAt()), 90*time.Second)
		r.send(&protocol.Live{Version: 11, Digest: r.replica.Loaded().Digest})
		expect(t, "age without lag", time.Since(r.CurrentAt()), 0)
		cutAt := time.Now()
		r.cut()
		time.Sleep(time.Minute)
		expect(t, "current after a cut", r.CurrentAt(), cutAt)
	})
}

func TestCatchUpReachesWatchersAsADifference(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.catchUp(10, x, y, z)
		events := r.watch()
		r.cut()
		expect(t, "pods sent", r.catchUp(20, x, nodetest.Pod(z.Key, 20, 0)), 1)
		expect(t, "events", events(), "DELETED a/y@10, MODIFIED a/z@20, ")
		expect(t, "restores", r.restores, 0)
	})
}

func TestRestoreExpiresWatchersAndBeginsAnEpoch(t *testing.T) {
	for version, pods := range map[uint64][]*record.Record{5: {x}, 20: {x, z}} {
		withMirror(t, func(t *testing.T, r *rig) {
			r.catchUp(10, x, y)
			events := r.watch()
			r.cut()
			r.catchUp(version, pods...)
			stored := r.replica.Disk.Record()
			expect(t, "events", events(), snapshot.ErrExpired.Error())
			expect(t, "epoch, rewound and heard", [3]uint64{stored.Epoch, stored.Rewound, r.Status().Heard}, [3]uint64{1, 10, version})
		})
	}
}

func TestViewThatDiffersFromTheCloudsIsLeftAsItIsAndComparedAgain(t *testing.T) {
	wrong := patch(x, nodetest.Pod(x.Key, 11, 0))
	wrong.Check++
	for _, frames := range [][]protocol.Frame{
		{wrong}, {patch(y, y)}, {&protocol.Remove{Key: y.Key, Version: 11}}, {&protocol.Live{Version: 11}},
		{&protocol.Snapshot{}, chunk(y), &protocol.Commit{Version: 11, Digest: z.Digest}},
	} {
		withMirror(t, func(t *testing.T, r *rig) {
			r.catchUp(10, x)
			r.send(frames...)
			expect(t, "compares", r.next().Compare, true)
			expect(t, "repairs", r.repairs, 1)
			r.holds(10, x)
		})
	}
}

func TestFrameOutOfOrderFailsTheStreamAndNotTheNode(t *testing.T) {
	for _, frame := range []protocol.Frame{chunk(x), &protocol.Commit{Version: 5}, &protocol.Put{Object: x.JSON}, &protocol.Live{Version: 5}} {
		withMirror(t, func(t *testing.T, r *rig) {
			r.send(frame)
			expect(t, "failures", r.Status().Failures, 1)
			r.next()
			r.catchUp(10, x)
		})
	}
}

func TestLostBodyAloneIsFetchedAgainAndWatchersNoticeNothing(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.catchUp(10, x, y, z)
		events := r.watch()
		db, err := sql.Open("sqlite", r.options.Path)
		if err == nil {
			_, err = db.Exec("DELETE FROM bodies WHERE length(json) >= ? AND length(json) < ?", y.Size(), z.Size())
			err = errors.Join(err, db.Close())
		}
		if err != nil {
			t.Fatal(err)
		}
		r.Verify()
		expect(t, "version offered for a replay", r.next().Version, 0)
		expect(t, "pods sent", r.catchUp(10, x, y, z), 1)
		expect(t, "events", events(), "")
		expect(t, "repairs and restores", [2]uint64{r.repairs, r.restores}, [2]uint64{1, 0})
	})
}

func TestViewOfMetadataTakesAWiderViewsStateAsTheCloudWouldSendIt(t *testing.T) {
	withMirror(t, func(t *testing.T, r *rig) {
		r.catchUp(10, x, y)
		partial := &rig{t: t, store: r.store, Mirror: New(NewReplica(r.replica.Shared, r.replica.Scope, r.store.Views.New(r.replica.Scope.Scope(), true)), false)}
		defer partial.replica.Unload()
		seed := &Seed{Resource: nodetest.Pods, Version: 10, Objects: []*store.Object{store.ObjectOf(x), store.ObjectOf(y)}}
		if adopted, err := partial.replica.TryAdopt(seed, r); !adopted || err != nil {
			t.Fatalf("adopted: %t, with %v", adopted, err)
		}
		r.store.Upkeep(0)
		partial.holds(10, x.Metadata(), y.Metadata())
	})
}
