package access

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

type rightKey struct {
	user  string
	scope protocol.Scope
}

// right is what one user may do in one scope. It is checked once for all its holders, on all nodes.
type right struct {
	user    user
	scope   *selector.Selector
	may     permissions
	holders map[*holder]struct{}
	// unsure marks a right whose last check failed, or may have raced with a change.
	unsure bool
	// A standing right is checked when it has not been since checkedAt for long.
	standing  bool
	checkedAt time.Time
}

// holder is a stream that depends on a grant.
type holder struct {
	stream *exchange.Stream
	claims *claims
	// verbs hears what the user may do, at first and on each change. Its error ends the stream.
	verbs func([]string) error
}

// Admit lets a stream's node hold a scope on a grant, for as long as that holds.
func (r *Reviewer) Admit(s *exchange.Stream, grant []byte, scope *selector.Selector) error {
	c, granted, err := r.verify(s.Node, grant)
	if err == nil {
		err = r.hold(s, c, granted, scope.ReadableWith, func(verbs []string) error {
			if granted.Contains(scope) && scope.ReadableWith(verbs) {
				return nil
			}
			return protocol.GrantRefused.Because(fmt.Sprintf("user %q may not read %s", c.Caller.User.Name, scope))
		})
	}
	if protocol.EndsGrant(err) {
		klog.InfoS("Refused a view", "node", s.Node, "user", c.Caller.User.Name, "scope", scope.String(), "reason", err.Error())
	}
	return err
}

// Hold tells a node when the verbs behind a grant change, or it ends.
func (r *Reviewer) Hold(s *exchange.Stream, request *protocol.Hold) error {
	c, granted, err := r.verify(s.Node, request.Grant)
	if err != nil {
		return err
	}
	allStill := func(verbs []string) bool { return sets.New(verbs...).HasAll(request.Verbs...) }
	return r.hold(s, c, granted, allStill, func(verbs []string) error {
		if len(verbs) == 0 {
			return protocol.GrantRefused.Because(fmt.Sprintf("user %q may no longer read %s", c.Caller.User.Name, granted))
		}
		if !slices.Equal(verbs, request.Verbs) {
			s.Send(&protocol.Verdict{Verbs: verbs})
		}
		return nil
	})
}

// hold makes a stream a holder of its grant's right. enough says whether some verbs are all that the node expects.
func (r *Reviewer) hold(s *exchange.Stream, c claims, scope *selector.Selector, enough func([]string) bool, verbs func([]string) error) error {
	key, h := rightKey{string(encode(c.Caller.User)), scope.Scope()}, &holder{stream: s, claims: &c, verbs: verbs}
	if err := r.bind(h); err != nil {
		return err
	}
	if r.expired(&c) {
		return errGrantExpired
	}
	_, withdrawn := r.withdrawn.Get(key)
	r.mu.Lock()
	if r.rights[key] == nil && c.Standing != nil && !withdrawn {
		r.rights[key] = &right{user: c.Caller.User, scope: scope, may: permissions{verbs: c.Standing}, holders: map[*holder]struct{}{}, standing: true}
	}
	// A right may have grown without this replica's knowing, if the node was reviewed at another.
	if known := r.rights[key]; known == nil || !enough(known.may.verbs) {
		sweeps := r.sweeps
		r.mu.Unlock()
		may, err := r.decisions.verbs(s.Context(), c.Caller.User, scope, readVerbs)
		if err != nil {
			return err
		}
		r.update(key, may)
		if r.mu.Lock(); r.rights[key] == nil {
			r.rights[key] = &right{user: c.Caller.User, scope: scope, may: may, holders: map[*holder]struct{}{}}
		}
		r.rights[key].unsure = r.rights[key].unsure || sweeps != r.sweeps
	}
	held := r.rights[key]
	held.holders[h] = struct{}{}
	may := held.may
	r.mu.Unlock()
	context.AfterFunc(s.Context(), func() { r.forget(h, key) })
	return verbs(may.verbs)
}

func (r *Reviewer) forget(h *holder, key rightKey) {
	r.mu.Lock()
	defer r.mu.Unlock()
	held := r.rights[key]
	// A right that was taken on the grant's word is checked even if its holders leave before that.
	if delete(held.holders, h); len(held.holders) == 0 && (!held.standing || !held.checkedAt.IsZero()) {
		delete(r.rights, key)
	}
}

// update passes what a user may do now to the holders of that right, if it is news.
func (r *Reviewer) update(key rightKey, may permissions) {
	var told []*holder
	r.mu.Lock()
	if held := r.rights[key]; held != nil {
		if !slices.Equal(held.may.verbs, may.verbs) {
			told = holdersIn(held.holders)
			if held.standing {
				r.withdrawn.Add(key, true)
			}
		}
		if held.may, held.checkedAt = may, time.Now(); len(held.holders) == 0 {
			delete(r.rights, key)
		}
	}
	r.mu.Unlock()
	for _, h := range told {
		if err := h.verbs(may.verbs); err != nil {
			h.end(err)
		}
	}
}

func holdersIn(set map[*holder]struct{}) []*holder { return slices.Collect(maps.Keys(set)) }

func (h *holder) end(why error) {
	klog.V(1).InfoS("A grant has ended", "node", h.stream.Node, "reason", why.Error())
	h.stream.Refuse(why)
}
