package catalog

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func get(key string) Query { return Query{Scope: nodetest.Scope(key), Caller: "reader", Get: true} }

func TestOlderViewThatOutlivesANewerDoesNotAnswerInItsPlace(t *testing.T) {
	for name, remove := range map[string]func(r *rig, older, newer *view){
		"it evicts the newer to grow": func(r *rig, older, _ *view) { r.evictor.evict(0, older, anyUnused) },
		"it has a reader when the newer outgrows its room": func(r *rig, _, newer *view) {
			r.watch(by("reader", "a"))
			r.evictor.giveUp(newer)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withCatalog(t, func(t *testing.T, r *rig) {
				r.Put("a/old", 10)
				r.mustList("a")
				idle()
				r.Put("a/new", 10)
				r.expectCount(get("a/new"), 1)
				idle()
				r.Cut()
				remove(r, r.index.find(nodetest.Scope("a"), false), r.index.find(nodetest.Scope("a/new"), false))
				if got, err := r.listAs(get("a/new")); !errors.Is(err, ErrBehind) {
					t.Errorf("the get has %v and %v", got, err)
				}
				r.expectCount(get("a/old"), 1)
				r.Connect()
				r.expectCount(by("reader", "a"), 2)
			})
		})
	}
}

func TestBorrowedGetIsAnsweredAgainThoughTheViewOfItsNameIsBehind(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.Put("a/x", 10)
		r.expectCount(get("a/x"), 1)
		idle()
		r.Put("a/y", 10)
		r.expectCount(r.selecting("reader", "a", "!absent"), 2)
		idle()
		r.Cut()
		// A view has such a mark from the wider one that it began with.
		inherited := protocol.Written{Scope: r.selecting("reader", "a", "other").Scope.Scope(), Version: r.Put("a/z", 10)}
		r.index.find(nodetest.Scope("a/x"), false).replica.Disk.Miss(inherited)
		for range 2 {
			r.expectCount(get("a/x"), 1)
		}
		if err := r.wake(r.index.find(nodetest.Scope("a/x"), false), "reader", full); err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		r.expectCount(get("a/x"), 1)
	})
}

func TestReadOfMetadataKeepsToItsViewBeforeTheCloudHasToldOfTheCluster(t *testing.T) {
	withCatalog(t, func(_ *testing.T, r *rig) {
		r.Put("a/old", 10)
		r.mustList("a")
		idle()
		r.Put("a/new", 10)
		metadata := Query{Scope: nodetest.Scope("a"), Caller: "reader", Metadata: true}
		r.expectCount(metadata, 2)
		r.Cut()
		r.Silence()
		r.Uplink.Handle(uplink.Inbound{State: &uplink.State{Session: 2, Features: uplink.Features{Tunnels: true}}})
		r.expectCount(metadata, 2)
	})
}
