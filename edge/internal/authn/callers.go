package authn

import (
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/offline"
	"github.com/metarelay/metarelay/edge/internal/store"
)

// callers is the stored table of accepted credentials, and of refusals. Its readers get copies.
type callers struct {
	// Fixed.
	store    *store.Store
	orphaned func(identity string)

	// saving makes changes reach the store in the order in which they were made. It is taken before mu.
	saving sync.Mutex

	mu                 sync.Mutex
	accepted, refusals map[string]*caller
	// audiences are those of accepted tokens: the apiserver's.
	audiences map[audience]struct{}
}

// loadCallers skips what it cannot read. That costs a caller one review.
func loadCallers(s *store.Store, orphaned func(string)) *callers {
	all := &callers{store: s, orphaned: orphaned, accepted: map[string]*caller{}, refusals: map[string]*caller{}, audiences: map[audience]struct{}{}}
	for key, text := range s.Entries(store.Callers) {
		c := &caller{revoked: make(chan struct{})}
		if err := json.Unmarshal(text, c); err != nil {
			klog.ErrorS(err, "Skipping a stored caller")
			continue
		}
		if c.Identity != "" {
			all.noteAudiences(c.Account)
		}
		all.tableOf(c)[key] = c
	}
	return all
}

func (all *callers) tableOf(c *caller) map[string]*caller {
	if c.Ended {
		return all.refusals
	}
	return all.accepted
}

func (all *callers) noteAudiences(a *account) {
	if a == nil {
		return
	}
	for _, name := range a.Audiences {
		all.audiences[audience{a.Issuer, name}] = struct{}{}
	}
}

func (all *callers) get(key string) (caller, bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if c := all.accepted[key]; c != nil {
		return *c, true
	}
	return caller{}, false
}

// use is get for a request.
func (all *callers) use(key string) (caller, bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	c := all.accepted[key]
	if c == nil {
		return caller{}, false
	}
	c.usedAt = time.Now()
	return *c, true
}

// vouchFor says whether a token is meant for the apiserver.
func (all *callers) vouchFor(a *account) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	return a.isFor(all.audiences)
}

// meantForOthers is the opposite, once the node knows the apiserver's audience.
func (all *callers) meantForOthers(a *account) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	return len(all.audiences) > 0 && !a.isFor(all.audiences)
}

// refused says whether a refusal holds for a token, however that is spelled.
func (all *callers) refused(a *account, expires int64) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, refusal := range all.refusals {
		if all.holdsFor(refusal, a, expires) {
			return true
		}
	}
	return false
}

// holdsFor leaves out the refusal of a token that was never meant for the apiserver, which says nothing of its pod.
func (all *callers) holdsFor(refusal *caller, a *account, expires int64) bool {
	refused := refusal.Account
	if a == nil || refused == nil || refused.Binding == "" || refused.Binding != a.Binding {
		return false
	}
	return refused.isFor(all.audiences) && (refusal.UpTo == 0 || expires <= refusal.UpTo)
}

// refusedByKey is for format 1, which kept some refusals under the token's hash and with nothing else.
func (all *callers) refusedByKey(key string) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.refusals[key] != nil
}

// lendersTo returns the identities whose rights a service account's token has offline.
func (all *callers) lendersTo(a *account) []string {
	all.mu.Lock()
	defer all.mu.Unlock()
	var siblings []*caller
	personal := map[string]bool{}
	for _, c := range all.accepted {
		if c.Account != nil && c.Account.UID == a.UID {
			siblings = append(siblings, c)
			personal[c.Account.Binding] = personal[c.Account.Binding] || c.Personal
		}
	}
	holder := func(of *account) offline.Holder {
		return offline.Holder{Account: of.UID, Binding: of.Binding, Personal: personal[of.Binding]}
	}
	lenders := map[string]struct{}{}
	for _, c := range siblings {
		if offline.Lends(holder(c.Account), holder(a)) {
			lenders[c.Identity] = struct{}{}
		}
	}
	return slices.Collect(maps.Keys(lenders))
}

func (all *callers) identitiesOf(fits func(user string) bool) []string {
	all.mu.Lock()
	defer all.mu.Unlock()
	identities := map[string]struct{}{}
	for _, c := range all.accepted {
		if fits(c.User) {
			identities[c.Identity] = struct{}{}
		}
	}
	return slices.Collect(maps.Keys(identities))
}

// accountUID returns "" for a service account that has had no token accepted.
func (all *callers) accountUID(user string) string {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, c := range all.accepted {
		if c.User == user && c.Account != nil {
			return c.Account.UID
		}
	}
	return ""
}

// answersTo says whether the apiserver has accepted a token for one of some audiences.
func (all *callers) answersTo(names []string) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	for accepted := range all.audiences {
		if slices.Contains(names, accepted.name) {
			return true
		}
	}
	return false
}
