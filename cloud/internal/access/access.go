// Package access asks the apiserver who a node's callers are and what they may
// read, signs the answer as a grant, and ends the streams of a grant that no
// longer holds. It trusts a node for nothing but its name.
package access

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/lru"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/limit"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

var readVerbs = []string{"get", "list", "watch"}

// A node's reviews are paced, so that it cannot use up the cloud's calls to the apiserver.
const reviewRate, reviewBurst = 50, 500

// Reviewer answers nodes' questions, and watches over their grants.
type Reviewer struct {
	// Fixed.
	cluster    *cluster.Cluster
	center     *dynamiccontroller.HandlerCenter
	key        func() []byte
	reviews    *limit.PerClient
	decisions  *decisions
	confirming *semaphore.Weighted

	// blind has the places where the cloud may not read bound objects.
	blind *lru.Cache
	// withdrawn has the standing rights that were found to have changed.
	withdrawn *lru.Cache

	mu       sync.Mutex
	rights   map[rightKey]*right
	bindings map[binding]map[*holder]struct{}
	// sweeps counts the changes of RBAC that have been noticed.
	sweeps int
	// endings counts the bound objects that were found to be gone.
	endings int
}

// Options are a reviewer's parts and settings.
type Options struct {
	Cluster *cluster.Cluster
	Center  *dynamiccontroller.HandlerCenter
	// Key signs grants, and is the same on all replicas.
	Key func() []byte
	// EachPod keeps one service account's pods from sharing their reviews.
	EachPod  bool
	Registry prometheus.Registerer
}

// NewReviewer returns a reviewer with no holders.
func NewReviewer(options Options) *Reviewer {
	c, center, key := options.Cluster, options.Center, options.Key
	return &Reviewer{
		cluster: c, center: center, key: key, decisions: newDecisions(c), reviews: limit.NewPerClient(reviewRate, reviewBurst),
		blind: lru.New(maxBlind), withdrawn: lru.New(maxDecisions), confirming: semaphore.NewWeighted(pollUpTo),
		rights: map[rightKey]*right{}, bindings: map[binding]map[*holder]struct{}{},
	}
}

// Review answers a node's question with a Verdict.
func (r *Reviewer) Review(s *exchange.Stream, review *protocol.Review) error {
	if err := r.reviews.For(s.Node).Wait(s.Context()); err != nil {
		return err
	}
	verdict := &protocol.Verdict{}
	c := claims{Caller: caller{User: userOf(NodeUser(s.Node))}}
	var err error
	if !review.AsNode {
		if c, verdict.Audiences, err = r.authenticate(s, review.Token); err != nil {
			return err
		}
	}
	if verdict.User = c.Caller.User.Name; verdict.User != "" {
		verdict.Identity = c.Caller.identity()
		if review.Verb != "" {
			err = r.authorize(s, c, review, verdict)
		}
	}
	if err == nil {
		s.Send(verdict)
	}
	return err
}

// authenticate returns no user for a token that the apiserver does not take, or that belongs on another node.
func (r *Reviewer) authenticate(s *exchange.Stream, token string) (c claims, audiences []string, err error) {
	if token == "" || ForeignToken(s.Node, token) {
		return c, nil, nil
	}
	ctx, cancel := context.WithTimeout(cluster.Quiet(s.Context()), cluster.Timeout)
	defer cancel()
	notReady := r.cluster.Ready(ctx)
	review, err := r.cluster.Typed.AuthenticationV1().TokenReviews().Create(ctx,
		&authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}, metav1.CreateOptions{})
	if err != nil {
		return c, nil, fmt.Errorf("metarelay-cloud cannot review a token: %w", err)
	}
	if !review.Status.Authenticated {
		return c, nil, notReady
	}
	c.Caller.User, c.Expires = userOf(review.Status.User), time.Now().Add(grantLifetime).Truncate(grantExtra).Unix()
	if told := satoken.Read(token); told != nil {
		if told.Expires != 0 {
			c.Expires = told.Expires + int64(grantExtra/time.Second)
		}
		if told.User() == c.Caller.User.Name {
			c.Caller.Namespace, c.Caller.Bound = told.Namespace, told.Bound
		}
	}
	// The apiserver takes a token for a few seconds after its pod has gone.
	if err = r.checkBindings(ctx, s.Node, c.Caller); protocol.CallerGone.Is(err) {
		klog.InfoS("Refused a token", "node", s.Node, "user", c.Caller.User.Name, "reason", err.Error())
		return claims{}, nil, nil
	}
	return c, review.Status.Audiences, err
}

// ForeignToken says whether a token says of itself that it is for another node.
func ForeignToken(node, token string) bool {
	told := satoken.Read(token)
	if told == nil || told.Node == "" || told.Node == node {
		return false
	}
	klog.InfoS("Refused a token", "node", node, "user", told.User(), "reason", "it is bound to another node", "boundTo", told.Node)
	return true
}

func (r *Reviewer) authorize(s *exchange.Stream, c claims, review *protocol.Review, verdict *protocol.Verdict) error {
	asked, err := selector.Parse(review.Scope)
	if err != nil || !slices.Contains(readVerbs, review.Verb) || review.Verb == "get" && asked.Scope() != asked.Unfiltered().Scope() {
		return protocol.Unsupported.Because("the cloud does not review this request")
	}
	for _, scope := range widestFirst(asked) {
		decision, err := r.decisions.decide(s.Context(), c.Caller.User, review.Verb, scope)
		if err != nil {
			return err
		}
		if !decision.allowed {
			verdict.Reason = decision.reason
			continue
		}
		// The other verbs come along, so that the node need not ask again when a watch follows a list.
		may, err := r.decisions.verbs(s.Context(), c.Caller.User, scope, readVerbs)
		if err != nil {
			return err
		}
		if c.Scope = scope.Scope(); review.AsNode && standing(s.Node, scope, may) {
			c.Standing = may.verbs
		}
		verdict.Verbs, verdict.Scope, verdict.Grant, verdict.Reason = may.verbs, c.Scope, r.sign(s.Node, c), ""
		r.update(rightKey{string(encode(c.Caller.User)), c.Scope}, may)
		return nil
	}
	klog.V(1).InfoS("Denied a read", "node", s.Node, "user", verdict.User, "verb", review.Verb, "scope", asked.String(), "reason", verdict.Reason)
	return nil
}

// widestFirst lists the scopes around one. A wide answer serves many requests, on many nodes.
func widestFirst(asked *selector.Selector) []*selector.Selector {
	scopes := []*selector.Selector{asked.Widen(false), asked.Widen(true), asked.Unfiltered(), asked}
	return slices.CompactFunc(scopes, func(a, b *selector.Selector) bool { return a.Scope() == b.Scope() })
}
