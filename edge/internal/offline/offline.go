// Package offline has the rules for who may read what during an outage, which is
// when the link is down or the cloud cannot reach the apiserver. They apply at no
// other time: a slow or failing review is no outage. The rules are functions of
// facts that others gather. docs/security.md states them for users.
package offline

import (
	"slices"
	"time"

	"github.com/metarelay/metarelay/pkg/selector"
)

// leeway is how long the apiserver takes a token after its expiry.
const leeway = time.Minute

// Outage has its times by the cluster's clock.
type Outage struct {
	// Reached is when the apiserver was last known to be within reach, and Began when it was found not to be.
	Reached, Began time.Time
	Now            time.Time
	// Grace is --offline-token-grace.
	Grace time.Duration
}

// Keeps is the rule of time. expires is zero for a token that names no expiry.
// The grace is for a token that could not be renewed, not for one that was dead before the outage.
func (o Outage) Keeps(expires time.Time) bool {
	if expires.IsZero() {
		return o.Now.Sub(o.Began) < o.Grace
	}
	return o.Now.Sub(expires) < o.Grace && !expires.Add(leeway).Before(o.Reached)
}

// UnseenToken is what is known of a token that the apiserver has never accepted from this node.
type UnseenToken struct {
	// Signed says that one of the cluster's published keys has signed it.
	Signed bool
	// ForAPIServer says that an accepted token had its issuer and audience. The same keys sign tokens for others.
	ForAPIServer bool
	// ForPodHere says that it is bound to a pod, and to no other node.
	ForPodHere bool
	// PodGone says that the node has seen the pod go, or one of its tokens refused.
	PodGone bool
	Expires time.Time
}

// Admits is the rule for unseen tokens, which is there for a pod whose token the kubelet has just rotated.
func (o Outage) Admits(t UnseenToken) bool {
	return t.Signed && t.ForAPIServer && t.ForPodHere && !t.PodGone && !t.Expires.IsZero() && o.Keeps(t.Expires)
}

// Holder is the holder of a service account's token.
type Holder struct {
	// Account and Binding are the UIDs of the service account and of what the token is bound to.
	Account, Binding string
	// Personal says that an authorizer treats this holder differently from the account's others.
	Personal bool
}

// Lends is the rule for whose rights a holder has: its own, and those of its account on this node.
func Lends(lender, borrower Holder) bool {
	return lender.Account == borrower.Account && (lender.Binding == borrower.Binding || !lender.Personal && !borrower.Personal)
}

// Right is what the apiserver has last allowed in a scope.
type Right struct {
	Scope *selector.Selector
	Verbs []string
	// Inherited marks a right that an earlier release stored, and applied to all that lies inside its scope.
	Inherited bool
}

// Allows is the rule for reads. Whoever may list a scope can learn all that is in
// it, so they may also get and watch there. Any other right is for its own scope alone.
func (r Right) Allows(verb string, scope *selector.Selector) bool {
	switch {
	case !r.Encloses(scope):
		return false
	case r.Lists():
		return true
	}
	return slices.Contains(r.Verbs, verb) && (r.Inherited || r.Scope.Scope() == scope.Scope())
}

// MayShow says whether a get could be of an object that the right lets its holder list. The object itself must tell.
func (r Right) MayShow(name *selector.Selector) bool { return r.Lists() && r.Scope.Overlaps(name) }

// Lists says whether the right includes listing.
func (r Right) Lists() bool { return slices.Contains(r.Verbs, "list") }

// Encloses is stricter than containment: to an authorizer, a request for all
// namespaces is that, even if a field selector narrows it to one.
func (r Right) Encloses(scope *selector.Selector) bool {
	namespace := r.Scope.Scope().Namespace
	return r.Scope.Contains(scope) && (namespace == "" || namespace == scope.Scope().Namespace)
}
