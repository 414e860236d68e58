package metaserver

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/metarelay/metarelay/edge/internal/gate"
	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func TestStalledListsAreBoundedAndHoldUpNoOtherCaller(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		server := New(Options{Registry: prometheus.NewRegistry(), Memory: memory.NewBudget(8 << 20), Uplink: nodetest.NewCloud().Uplink})
		list := func(user string, size int64, write func()) error {
			c := &call{Server: server, w: httptest.NewRecorder(), r: httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil), user: user}
			format, err := render.Negotiate(c.r, "list", nodetest.Scope("").GVR(), nodetest.Pods)
			if err != nil {
				return err
			}
			return (&read{call: c, pass: &gate.Pass{}}).stream(&source.Answer{Resource: nodetest.Pods, Objects: &source.Objects{Bytes: size}}, format, func(render.Out) error {
				write()
				return nil
			})
		}
		resumed, refusals := make(chan struct{}), make(chan error, 2*maxAnswers)
		var lists sync.WaitGroup
		defer lists.Wait()
		defer close(resumed)
		for range cap(refusals) {
			lists.Go(func() { refusals <- list("stalled", 1<<20, func() { <-resumed }) })
		}
		synctest.Wait()
		if err := errors.Join(list("other", 1<<20, func() {}), list("stalled", smallAnswer, func() {})); err != nil || len(refusals) != 0 {
			t.Errorf("another caller and a small answer get %v, after %d refusals", err, len(refusals))
		}
		time.Sleep(turnWait + time.Second)
		if writing := cap(refusals) - len(refusals); writing != maxAnswersEach {
			t.Errorf("%d lists are being written", writing)
		}
		for range len(refusals) {
			if err := <-refusals; !protocol.TooMany.Is(err) {
				t.Fatalf("a list beyond the bound gets %v", err)
			}
		}
	})
}
