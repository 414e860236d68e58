package authz

import (
	"bytes"
	"cmp"
	"encoding/json"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// maxRights bounds the stored rights. Whoever has the most loses the one unused for longest.
// An essential identity loses none while it has at most protectedRights.
const maxRights, protectedRights = 1536, 1024

// rights is the stored table of rights.
type rights struct {
	// Fixed.
	store *store.Store
	// hold is called, under mu, for each new right.
	hold      func(*right)
	essential func() []string
	shrunk    chan struct{}

	// saving makes changes reach the store in the order in which they were made. It is taken before mu.
	saving sync.Mutex

	mu         sync.Mutex
	byIdentity map[string][]*right
	total      int
	revoked    sets.Set[schema.GroupVersionResource]
}

func newRights(s *store.Store, hold func(*right), essential func() []string) *rights {
	return &rights{store: s, hold: hold, essential: essential, shrunk: make(chan struct{}, 1), byIdentity: map[string][]*right{}, revoked: sets.New[schema.GroupVersionResource]()}
}

// all is for a caller that holds mu.
func (t *rights) all() iter.Seq[*right] {
	return func(yield func(*right) bool) {
		for _, own := range t.byIdentity {
			for _, r := range own {
				if !yield(r) {
					return
				}
			}
		}
	}
}

func (t *rights) add(r *right) {
	t.byIdentity[r.Identity] = append(t.byIdentity[r.Identity], r)
	t.total++
}

func (t *rights) count(identity string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.byIdentity[identity])
}

// each visits some identities' rights under the mutex.
func (t *rights) each(identities []string, visit func(*right)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, identity := range identities {
		for _, r := range t.byIdentity[identity] {
			visit(r)
		}
	}
}

func (t *rights) permit(identities []string, fits func(*right) bool) (permit *Permit) {
	t.each(identities, func(r *right) {
		if permit == nil && fits(r) {
			r.usedAt = time.Now()
			permit = &Permit{Lost: r.lost}
		}
	})
	return permit
}

func (t *rights) scopes(identities []string, fits func(*right) bool) (scopes []*selector.Selector) {
	t.each(identities, func(r *right) {
		if fits(r) {
			scopes = append(scopes, r.selector)
		}
	})
	return scopes
}

// matching returns anybody's rights that fit, the most promising first.
func (t *rights) matching(fits func(*right) bool) (found []*right) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for r := range t.all() {
		if fits(r) {
			found = append(found, r)
		}
	}
	slices.SortFunc(found, func(a, b *right) int {
		return cmp.Or(a.unansweredAt.Compare(b.unansweredAt), b.usedAt.Compare(a.usedAt))
	})
	return found
}

func (t *rights) noteUnanswered(grant []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for r := range t.all() {
		if bytes.Equal(r.Grant, grant) {
			r.unansweredAt = time.Now()
		}
	}
}

func (t *rights) takeRevoked() sets.Set[schema.GroupVersionResource] {
	t.mu.Lock()
	defer t.mu.Unlock()
	revoked := t.revoked
	t.revoked = sets.New[schema.GroupVersionResource]()
	return revoked
}

// change is one edit of the table, made under its mutex.
type change struct {
	*rights
	entries map[string][]byte
}

// edit stores the result outside the mutex.
func (t *rights) edit(edit func(*change)) {
	t.saving.Lock()
	defer t.saving.Unlock()
	ch := &change{rights: t, entries: map[string][]byte{}}
	t.mu.Lock()
	edit(ch)
	t.mu.Unlock()
	if len(ch.entries) > 0 {
		t.store.Save(store.Rights, ch.entries)
	}
}

func (ch *change) find(identity string, scope protocol.Scope) *right {
	for _, r := range ch.byIdentity[identity] {
		if r.Scope == scope {
			return r
		}
	}
	return nil
}

func (ch *change) has(r *right) bool { return ch.find(r.Identity, r.Scope) == r }

func (ch *change) put(r *right) {
	r.lost, r.usedAt = make(chan struct{}), time.Now()
	if old := ch.find(r.Identity, r.Scope); old != nil {
		if slices.Equal(old.Verbs, r.Verbs) && bytes.Equal(old.Grant, r.Grant) && old.rule().Inherited == r.rule().Inherited {
			return
		}
		if sets.New(r.Verbs...).HasAll(old.Verbs...) && !old.rule().Inherited {
			r.lost, old.lost = old.lost, r.lost
		}
		ch.drop(old)
	}
	if ch.total >= maxRights {
		ch.drop(slices.MinFunc(ch.greediest(), func(a, b *right) int { return a.usedAt.Compare(b.usedAt) }))
	}
	ch.add(r)
	ch.hold(r)
	ch.entries[r.key()], _ = json.Marshal(r) //nolint:errchkjson // plain fields only
}

// greediest returns the rights of the identity that has to give one up.
func (ch *change) greediest() []*right {
	candidates := maps.Clone(ch.byIdentity)
	if ch.essential != nil {
		for _, identity := range ch.essential() {
			if len(candidates[identity]) <= protectedRights && len(candidates) > 1 {
				delete(candidates, identity)
			}
		}
	}
	return slices.MaxFunc(slices.Collect(maps.Values(candidates)), func(a, b []*right) int { return len(a) - len(b) })
}

func (ch *change) drop(r *right) {
	if !ch.has(r) {
		return
	}
	ch.byIdentity[r.Identity] = slices.DeleteFunc(ch.byIdentity[r.Identity], func(other *right) bool { return other == r })
	if len(ch.byIdentity[r.Identity]) == 0 {
		delete(ch.byIdentity, r.Identity)
	}
	ch.total--
	close(r.lost)
	if r.release != nil {
		r.release()
	}
	ch.entries[r.key()] = nil
}

// revoke drops a right that was taken away, as opposed to one that was replaced or forgotten.
func (ch *change) revoke(r *right) {
	ch.drop(r)
	ch.revoked.Insert(r.selector.GVR())
	select {
	case ch.shrunk <- struct{}{}:
	default:
	}
}
