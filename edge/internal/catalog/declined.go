package catalog

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	maxDeclined = 256
	// A view is asked for again after askAgain if that cost only an offer. If it was fetched in vain, each wait is four times the last.
	askAgain, longestWait = 15 * time.Second, time.Hour
	// A forwarded watch tries its view every ten minutes, which keeps the health check failing.
	reportedFor = 11 * time.Minute
)

// declined remembers the views that were too large or too costly, so that their reads are forwarded at once.
type declined struct {
	mu    sync.Mutex
	byKey *simplelru.LRU[declinedKey, *decline]
}

// declinedKey has a digest, as a selector can be long.
type declinedKey struct {
	scope    protocol.Digest
	metadata bool
}

type decline struct {
	NotHeld
	scope string
	// costly says that only frugal readers are turned away.
	costly bool
	at     time.Time
	wait   time.Duration
	// objects is the size of the collection, and paged how many of them were asked for in pages since.
	objects, paged uint64
}

func newDeclined() *declined {
	byKey, _ := simplelru.NewLRU[declinedKey, *decline](maxDeclined, nil) // the size is valid
	return &declined{byKey: byKey}
}

func keyOf(scope *selector.Selector, metadata bool) declinedKey {
	return declinedKey{protocol.DigestOf([]byte(scope.String())), metadata}
}

// note hears that an awake view has been given up.
func (d *declined) note(v *view, s *mirror.Status, wanted demand) {
	costly, unwritable := errors.Is(s.Problem, mirror.ErrCostly) && wanted.pending == frugal, errors.Is(s.Problem, store.ErrWrite)
	if !costly && !unwritable && !mirror.OverBudget(s.Problem) {
		return
	}
	next := &decline{
		NotHeld: NotHeld{s.Problem, s.Resource}, scope: fmt.Sprintf("%.200s", v.scope), costly: costly,
		at: time.Now(), wait: askAgain, objects: s.Objects, paged: wanted.page,
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	key := keyOf(v.scope, v.metadata)
	last, again := d.byKey.Get(key)
	if wasted := !unwritable && !errors.Is(s.Problem, mirror.ErrDeclined) && s.Bytes > 16<<10; wasted {
		next.wait = 4 * askAgain
		if again {
			next.wait = min(4*last.wait, longestWait)
		}
	}
	// The room that the view itself gives up may be enough.
	if s.Saved != 0 && errors.Is(s.Problem, mirror.ErrDeclined) && !costly {
		next.wait = 0
	}
	if mirror.OverBudget(s.Problem) && (!again || !mirror.OverBudget(last.Cause)) {
		klog.ErrorS(s.Problem, "A view does not fit. Its reads are forwarded, and will fail in an outage", "scope", next.scope)
	}
	d.byKey.Add(key, next)
}

func (d *declined) find(q *Query, n need) *NotHeld {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.byKey.Len() == 0 {
		return nil
	}
	last, found := d.byKey.Get(keyOf(q.Scope, q.Metadata))
	if !found || time.Since(last.at) > last.wait || last.costly && (n == full || last.objects != 0 && q.Page >= last.objects) {
		return nil
	}
	last.paged = q.Page
	return &last.NotHeld
}

// lackedRoom says that a scope's view was given up for a budget.
func (d *declined) lackedRoom(q *Query) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	last, found := d.byKey.Peek(keyOf(q.Scope, q.Metadata))
	return found && mirror.OverBudget(last.Cause)
}

// countPage says whether the pages of a costly view now add up to all of it.
func (d *declined) countPage(q *Query) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	key := keyOf(q.Scope, q.Metadata)
	last, found := d.byKey.Get(key)
	if !found || !last.costly || last.objects == 0 || q.Page == 0 {
		return false
	}
	last.paged += q.Page
	return last.paged >= last.objects && d.byKey.Remove(key)
}

// forget hears that a view is live. How long it had to wait is kept, in case it outgrows its room again.
func (d *declined) forget(v *view) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.byKey.Len() == 0 {
		return
	}
	if last, found := d.byKey.Peek(keyOf(v.scope, v.metadata)); found {
		last.at = time.Time{}
	}
}

func (d *declined) overBudget() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, last := range d.byKey.Values() {
		if mirror.OverBudget(last.Cause) && time.Since(last.at) < max(last.wait, reportedFor) {
			return fmt.Errorf("some reads are forwarded, and will fail in an outage: %w", last.Cause)
		}
	}
	return nil
}
