package catalog

import (
	"fmt"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// wake wakes a view if the limits on awake views allow that. To make room it may put an unread one to sleep.
func (c *Catalog) wake(v *view, caller string, pending need) error {
	if v.peek().life == awake {
		return nil
	}
	c.admitting.Lock()
	defer c.admitting.Unlock()
	if v.peek().life != awake && !v.held() && !c.mayPin(caller) {
		if err := c.makeWay(caller); err != nil {
			c.evictor.forgetIfEmpty(v)
			return err
		}
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.wake(caller, pending)
	return nil
}

func (c *Catalog) makeWay(caller string) error {
	var all, own tally
	for _, v := range c.index.all() {
		u := v.peek()
		if u.life != awake || v.pinned() {
			continue
		}
		all.add(v, u)
		if u.demand.opener == caller && caller != "" {
			own.add(v, u)
		}
	}
	switch {
	case own.count >= c.options.MaxViewsPerCaller && !own.freeOne():
		return protocol.TooMany.Because(fmt.Sprintf("this caller has %d views in use (--max-views-per-caller)", own.count))
	case own.count < c.options.MaxViewsPerCaller && all.count >= c.options.MaxViews && !all.freeOne():
		return protocol.TooMany.Because(fmt.Sprintf("this node has %d views in use (--max-views)", all.count))
	}
	return nil
}

// tally counts awake views, and knows which was needed longest ago.
type tally struct {
	count    int
	oldest   *view
	neededAt time.Time
}

func (t *tally) add(v *view, u use) {
	t.count++
	if !v.held() && !u.demand.needed() && (t.oldest == nil || u.demand.neededAt.Before(t.neededAt)) {
		t.oldest, t.neededAt = v, u.demand.neededAt
	}
}

func (t *tally) freeOne() bool { return t.oldest != nil && t.oldest.sleepIfUnneeded(0) }
