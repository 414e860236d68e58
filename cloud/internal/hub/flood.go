package hub

import (
	"time"

	"golang.org/x/time/rate"
)

// In a flood, events wait up to gatherTime. Then many share one packet, and one
// commit on the node, which each cost more than an event does.
const (
	gatherTime = 150 * time.Millisecond
	// A flood is over floodRate deliveries a second. An event counts for at most
	// floodAudience of them: a rare event for a large fleet has nothing to wait for.
	floodRate, floodAudience = 2000, 40
)

// flood tells when there is one. It is used by the hub's inbox alone.
type flood struct{ prompt *rate.Limiter }

func newFlood() flood { return flood{rate.NewLimiter(floodRate, floodRate)} }

// gathers says whether an event for so many streams is to wait.
func (f flood) gathers(now time.Time, audience int) bool {
	if audience < 2 || f.prompt.AllowN(now, min(audience, floodAudience)) {
		return false
	}
	// What waits counts too, so that a flood is gathered for as long as it lasts.
	f.prompt.AllowN(now, int(f.prompt.TokensAt(now)))
	return true
}
