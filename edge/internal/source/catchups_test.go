package source

import (
	"errors"
	"testing"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
)

func TestOnlyTheLastEventOfACatchUpResumesAfterItEvenAfterARestart(t *testing.T) {
	options, scope, epoch := nodetest.StoreOptions(t), nodetest.Scope("a"), uint64(0)
	s := nodetest.Open(t, options)
	before := loadCatchUps(s, func() uint64 { return epoch })
	for _, told := range []snapshot.Told{{From: 10, To: 20, Last: 15}, {From: 30, To: 40}, {From: 50, To: 70, Last: 55}, {From: 50, To: 60, Last: 55}, {From: 80, To: 90, Last: 85}, {From: 80, To: 95}} {
		before.note(scope, told)
	}
	s.Close()
	for _, c := range []*catchUps{before, loadCatchUps(nodetest.Open(t, options), before.epoch)} {
		const expired = 0
		for version, want := range map[uint64]uint64{9: 9, 10: 10, 14: expired, 15: 20, 16: expired, 20: 20, 35: expired, 40: 40, 55: 60, 85: expired} {
			got, err := c.resume(scope, version)
			if errors.Is(err, snapshot.ErrExpired) != (want == expired) || err == nil && got != want {
				t.Errorf("%d resumes at %d with %v, want %d", version, got, err, want)
			}
		}
		_, otherScope := c.resume(nodetest.Scope("b"), 14)
		epoch = 1
		_, otherEpoch := c.resume(scope, 14)
		epoch = 0
		if otherScope != nil || otherEpoch != nil {
			t.Errorf("another scope gets %v, and another epoch %v", otherScope, otherEpoch)
		}
	}
}

func TestOnlyTheNewestCatchUpsAreKept(t *testing.T) {
	s := nodetest.Store(t)
	c := loadCatchUps(s, func() uint64 { return 0 })
	for i := range uint64(maxCatchUps + 1) {
		c.note(nodetest.Scope("a"), snapshot.Told{From: 10 * i, To: 10*i + 10})
	}
	c = loadCatchUps(s, c.epoch)
	_, oldest := c.resume(nodetest.Scope("a"), 5)
	_, next := c.resume(nodetest.Scope("a"), 15)
	if stored := len(s.Entries(store.CatchUps)); stored != maxCatchUps || oldest != nil || next == nil {
		t.Errorf("%d are stored; the oldest gives %v, and the next %v", stored, oldest, next)
	}
}
