package source

import (
	"errors"
	"testing"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
)

func listOf(scope string) *Read { return &Read{Scope: nodetest.Scope(scope)} }

func TestOnlyTheLastEventOfACatchUpResumesAfterItEvenAfterARestart(t *testing.T) {
	options, read, epoch := nodetest.StoreOptions(t), listOf("a"), uint64(0)
	s := nodetest.Open(t, options)
	before := loadCatchUps(s, func() uint64 { return epoch })
	for _, told := range []snapshot.Told{
		{First: 12, Last: 15, To: 20, Closed: true}, {First: 33, Last: 35, To: 40}, {First: 41, Last: 45, To: 45},
		{First: 55, Last: 55, To: 70, Closed: true}, {First: 55, Last: 55, To: 60, Closed: true},
		{First: 85, Last: 85, To: 90, Closed: true}, {First: 85, Last: 91, To: 95},
	} {
		before.note(read, told)
	}
	s.Close()
	for _, c := range []*catchUps{before, loadCatchUps(nodetest.Open(t, options), before.epoch)} {
		const expired = 0
		for version, want := range map[uint64]uint64{11: 11, 12: expired, 14: expired, 15: 20, 16: 16, 20: 20, 35: expired, 40: 40, 45: 45, 55: 60, 85: expired} {
			got, err := c.resume(read, version)
			if errors.Is(err, snapshot.ErrExpired) != (want == expired) || err == nil && got != want {
				t.Errorf("%d resumes at %d with %v, want %d", version, got, err, want)
			}
		}
		_, otherScope := c.resume(listOf("b"), 14)
		_, otherForm := c.resume(&Read{Scope: read.Scope, Form: Metadata}, 14)
		epoch = 1
		_, otherEpoch := c.resume(read, 14)
		epoch = 0
		if otherScope != nil || otherForm != nil || otherEpoch != nil {
			t.Errorf("another scope gets %v, another form %v, and another epoch %v", otherScope, otherForm, otherEpoch)
		}
	}
}

func TestOnlyTheNewestCatchUpsAreKept(t *testing.T) {
	s := nodetest.Store(t)
	c := loadCatchUps(s, func() uint64 { return 0 })
	for i := range uint64(maxCatchUps + 1) {
		c.note(listOf("a"), snapshot.Told{First: 10*i + 5, Last: 10*i + 5, To: 10*i + 10})
	}
	c = loadCatchUps(s, c.epoch)
	_, oldest := c.resume(listOf("a"), 5)
	_, next := c.resume(listOf("a"), 15)
	if stored := len(s.Entries(store.CatchUps)); stored != maxCatchUps || oldest != nil || next == nil {
		t.Errorf("%d are stored; the oldest gives %v, and the next %v", stored, oldest, next)
	}
}
