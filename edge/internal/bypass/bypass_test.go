package bypass

import (
	"context"
	"net/http/httptrace"
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/metarelay/metarelay/internal/bubble"
)

func TestEachFailureTurnsToTheOtherWayAndASuccessKeepsToIt(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var opened atomic.Bool
		b := &Bypass{open: func(netip.AddrPort) (func(), error) {
			opened.Store(true)
			return func() { opened.Store(false) }, nil
		}}
		// A dial that hangs never tells of its end in time.
		for i, step := range []struct{ takes, connects bool }{{false, true}, {false, false}, {true, false}, {false, false}, {true, true}, {true, false}, {false, true}} {
			ctx, end := context.WithCancel(t.Context())
			trace := httptrace.ContextClientTrace(b.Trace(ctx))
			trace.ConnectStart("tcp", "192.0.2.7:10010")
			took := opened.Load()
			if step.connects {
				trace.ConnectDone("tcp", "192.0.2.7:10010", nil)
			}
			end()
			synctest.Wait()
			if took != step.takes || opened.Load() {
				t.Errorf("attempt %d took it: %v; it is left open: %v", i, took, opened.Load())
			}
		}
	})
}
