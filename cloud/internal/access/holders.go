package access

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// holder is a stream that depends on a grant. A fleet has fifty for each node, so it keeps little.
type holder struct {
	// Fixed.
	stream *exchange.Stream
	// expiring is nil for a grant that does not expire.
	expiring *claims
	// enough says whether some verbs are all that it expects.
	enough func(verbs []string) bool
	// hear gets what the user may do, on each change. Its error ends the stream.
	hear func(held *right, verbs []string) error

	// listens is under the mutex of rights.
	listens bool
}

func newHolder(s *exchange.Stream, c *claims) *holder {
	if c.Expires == 0 {
		return &holder{stream: s}
	}
	return &holder{stream: s, expiring: c}
}

func mayNotRead(u user, scope *selector.Selector) error {
	return protocol.GrantRefused.Because(fmt.Sprintf("user %q may not read %s", u.Name, scope))
}

// Admit lets a stream's node hold a scope on a grant, for as long as that holds.
func (r *Reviewer) Admit(s *exchange.Stream, grant []byte, scope *selector.Selector) error {
	c, granted, err := r.verify(s.Node, grant)
	if err == nil {
		err = r.admit(s, &c, granted, scope)
	}
	if protocol.EndsGrant(err) {
		klog.InfoS("Refused a view", "node", s.Node, "user", c.Caller.User.Name, "scope", scope.String(), "reason", err.Error())
	}
	return err
}

func (r *Reviewer) admit(s *exchange.Stream, c *claims, granted, scope *selector.Selector) error {
	if !granted.Contains(scope) {
		return mayNotRead(c.Caller.User, scope)
	}
	if err := r.bind(s, c); err != nil {
		return err
	}
	holdOn := func(where *selector.Selector, enough func([]string) bool) error {
		h := newHolder(s, c)
		h.enough = enough
		h.hear = func(held *right, verbs []string) error {
			if !enough(verbs) {
				return mayNotRead(held.user, scope)
			}
			return nil
		}
		return r.rights.hold(where, c, h)
	}
	if granted.Scope() != scope.Scope() {
		err := holdOn(granted, func(verbs []string) bool { return slices.Contains(verbs, "list") })
		if !protocol.GrantRefused.Is(err) {
			return err
		}
	}
	return holdOn(scope, scope.ReadableWith)
}

// Hold tells a node when the verbs behind a grant change, or it ends.
func (r *Reviewer) Hold(s *exchange.Stream, request *protocol.Hold) error {
	c, scope, err := r.verify(s.Node, request.Grant)
	if err != nil {
		return err
	}
	if request.Scope != nil {
		part, err := selector.Parse(*request.Scope)
		if err != nil || !scope.Contains(part) {
			return protocol.GrantRefused.Because("the grant is not for this scope")
		}
		scope = part
	}
	// Format 1 stored such rights. The node asks again for each name, and keeps its views meanwhile.
	if nameless(scope) && slices.Contains(request.Verbs, "get") && !slices.Contains(request.Verbs, "list") {
		return protocol.ForeignGrant.Because("a right to get is given by name")
	}
	if err := r.bind(s, &c); err != nil {
		return err
	}
	h, known := newHolder(s, &c), request.Verbs
	h.enough = func(verbs []string) bool { return sets.New(verbs...).HasAll(known...) }
	h.hear = func(held *right, verbs []string) error {
		if len(verbs) == 0 {
			return protocol.GrantRefused.Because(fmt.Sprintf("user %q may no longer read %s", held.user.Name, held.scope))
		}
		if !slices.Equal(verbs, known) {
			s.Send(&protocol.Verdict{Verbs: verbs})
		}
		return nil
	}
	return r.rights.hold(scope, &c, h)
}

// bind makes a stream end with the credential that its grant was given for.
func (r *Reviewer) bind(s *exchange.Stream, c *claims) error {
	if err := r.bindings.bind(s, bindingsOf(s.Node, c.Caller)); err != nil {
		return err
	}
	if r.expired(s.Node, c) {
		return errGrantExpired
	}
	return nil
}

func (r *Reviewer) endExpired(context.Context) {
	for _, h := range r.rights.allHolders() {
		if h.expiring != nil && r.expired(h.stream.Node, h.expiring) {
			endGrant(h.stream, errGrantExpired)
		}
	}
}

func endGrant(s *exchange.Stream, why error) {
	klog.V(1).InfoS("A grant has ended", "node", s.Node, "reason", why.Error())
	s.Refuse(why)
}
