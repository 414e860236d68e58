package metaserver

import (
	"sync"
	"testing"
	"time"

	"github.com/metarelay/metarelay/internal/bubble"
)

func TestSchemaReadWaitsForTheLinkButNotForClients(t *testing.T) {
	for name, c := range map[string]struct {
		fetching, sending, waits time.Duration
		gets                     bool
	}{
		"a slow link":  {fetching: 20 * time.Second, sending: time.Second, waits: 21 * time.Second, gets: true},
		"a stuck link": {fetching: time.Hour, waits: fetchWait},
		"slow clients": {fetching: time.Second, sending: time.Hour, waits: time.Second + slowClient},
	} {
		bubble.Test(t, func(t *testing.T) {
			turns, began := newSchemaTurns(), time.Now()
			var holders sync.WaitGroup
			for range schemasAtOnce {
				turns.take(t.Context())
				holders.Go(func() {
					defer turns.giveBack()
					time.Sleep(c.fetching)
					turns.send(func() { time.Sleep(c.sending) })
				})
			}
			got := turns.take(t.Context())
			if waited := time.Since(began); got != c.gets || waited.Truncate(time.Second) != c.waits {
				t.Errorf("behind %s, a turn is %t after %s", name, got, waited)
			}
			holders.Wait()
			if !turns.take(t.Context()) {
				t.Errorf("after %s, there is no turn", name)
			}
		})
	}
}
