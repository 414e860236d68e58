package exchange

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

func TestFleetsResumedStreamsTakeTurnsAndAllAreServed(t *testing.T) {
	const nodes, each = 200, 50
	synctest.Test(t, func(t *testing.T) {
		var served atomic.Int64
		listed := make(chan struct{})
		e := New(func(Delivery) {}, func(s *Stream, _ protocol.Frame) error {
			served.Add(1)
			select {
			case <-listed:
				s.Send(&protocol.Unsynced{})
			case <-s.Context().Done():
			}
			<-s.Context().Done()
			return nil
		}, nil)
		expect := func(when string, least, most int64) {
			synctest.Wait()
			if got := served.Load(); got < least || got > most {
				t.Errorf("%s, %d are served; want %d to %d", when, got, least, most)
			}
		}
		for i := range uint64(nodes * each) {
			e.Handle(Upstream{From: Address{i / each, i % each}, Opens: true, Resumed: true, Frame: &protocol.Hold{}})
		}
		expect("at first", crowd, crowd+nodes)

		before := served.Load()
		e.Handle(Upstream{From: Address{nodes - 1, each}, Opens: true, Frame: &protocol.Review{}})
		expect("with a caller's question", before+1, before+1)

		time.Sleep(longestTurn)
		expect("when the turns are over", before+nodes/2, 2*(crowd+nodes)+1)

		e.Handle(Upstream{From: Address{nodes - 1, each - 1}, Frame: &protocol.Cancel{}})
		close(listed)
		expect("once they are answered", nodes*each, nodes*each)

		ctx, stop := context.WithCancel(t.Context())
		stop()
		if err := e.Run(ctx); err != nil {
			t.Error(err)
		}
	})
}
