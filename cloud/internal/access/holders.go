package access

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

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
	stream  *exchange.Stream
	expires int64
	// verbs hears what the user may do, at first and on each change. Its error ends the stream.
	verbs func([]string) error
}

// Admit lets a stream's node hold a scope on a grant, for as long as that holds.
func (r *Reviewer) Admit(s *exchange.Stream, grant []byte, scope *selector.Selector) error {
	c, granted, err := r.verify(s.Node, grant)
	if err == nil {
		err = r.hold(s, c, granted, func(verbs []string) error {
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
	return r.hold(s, c, granted, func(verbs []string) error {
		if len(verbs) == 0 {
			return protocol.GrantRefused.Because(fmt.Sprintf("user %q may no longer read %s", c.Caller.User.Name, granted))
		}
		if !slices.Equal(verbs, request.Verbs) {
			s.Send(&protocol.Verdict{Verbs: verbs})
		}
		return nil
	})
}

func (r *Reviewer) hold(s *exchange.Stream, c claims, scope *selector.Selector, verbs func([]string) error) error {
	if err := r.checkBindings(s.Context(), s.Node, c.Caller); err != nil {
		return err
	}
	key, h := rightKey{string(encode(c.Caller.User)), scope.Scope()}, &holder{stream: s, expires: c.Expires, verbs: verbs}
	r.mu.Lock()
	if r.rights[key] == nil && c.Standing != nil {
		r.rights[key] = &right{user: c.Caller.User, scope: scope, may: permissions{verbs: c.Standing}, holders: map[*holder]struct{}{}, standing: true}
	}
	if r.rights[key] == nil {
		sweeps := r.sweeps
		r.mu.Unlock()
		may, err := r.decisions.verbs(s.Context(), c.Caller.User, scope, readVerbs)
		if err != nil {
			return err
		}
		if r.mu.Lock(); r.rights[key] == nil {
			r.rights[key] = &right{user: c.Caller.User, scope: scope, may: may, holders: map[*holder]struct{}{}, unsure: sweeps != r.sweeps}
		}
	}
	held, bindings := r.rights[key], bindingsOf(s.Node, c.Caller)
	held.holders[h] = struct{}{}
	for _, b := range bindings {
		if r.bindings[b] == nil {
			r.bindings[b] = map[*holder]struct{}{}
		}
		r.bindings[b][h] = struct{}{}
	}
	may := held.may
	r.mu.Unlock()
	context.AfterFunc(s.Context(), func() { r.forget(h, key, bindings) })
	return verbs(may.verbs)
}

func (r *Reviewer) forget(h *holder, key rightKey, bindings []binding) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if delete(r.rights[key].holders, h); len(r.rights[key].holders) == 0 {
		delete(r.rights, key)
	}
	for _, b := range bindings {
		if delete(r.bindings[b], h); len(r.bindings[b]) == 0 {
			delete(r.bindings, b)
		}
	}
}

// update passes what a user may do now to the holders of that right, if it is news.
func (r *Reviewer) update(key rightKey, may permissions) {
	var told []*holder
	r.mu.Lock()
	if held := r.rights[key]; held != nil {
		if !slices.Equal(held.may.verbs, may.verbs) {
			told = holdersIn(held.holders)
		}
		held.may, held.checkedAt = may, time.Now()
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
