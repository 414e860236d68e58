// Package access asks the apiserver who a node's callers are and what they may
// read, signs the answer as a grant, and ends the streams of a grant that no
// longer holds. It trusts a node for nothing but its name.
//
// The apiserver has three answers. "Yes" and "no" are results. "Cannot say" is an error, and ends nothing.
package access

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
)

const (
	// reviewTimeout is above the 30 s that the apiserver gives a webhook, so that a slow answer is still an answer.
	reviewTimeout = 45 * time.Second
	// pollEvery is for what ends without a sign.
	pollEvery = 10 * time.Second
)

// Reviewer answers nodes' questions, and watches over their grants.
type Reviewer struct {
	key       func() []byte
	eachPod   bool
	pace      *pace
	tokens    *tokens
	followed  *followedTokens
	decisions *decisions
	rights    *rights
	bindings  *bindings
	rechecker *rechecker
	pods      *podWatch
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
	r := &Reviewer{
		key: options.Key, eachPod: options.EachPod, pace: newPace(options.Cluster.Config.RateLimiter.QPS()),
		tokens: &tokens{cluster: options.Cluster}, decisions: newDecisions(options.Cluster), bindings: newBindings(options.Cluster, options.Center),
	}
	r.followed = newFollowedTokens(r.tokens)
	r.rights = newRights(r.decisions, options.Center)
	r.pods = &podWatch{rights: r.rights, cluster: options.Cluster, center: options.Center}
	r.rechecker = &rechecker{rights: r.rights, center: options.Center}
	promauto.With(options.Registry).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "metarelay_cloud_oldest_review_seconds", Help: "How long ago the apiserver last answered for the right that has waited longest.",
	}, func() float64 { return r.rights.longestUnanswered().Seconds() })
	return r
}

// Run checks the grants and tokens in use again and again, until ctx ends.
// Each cause of an end has a job of its own, so that a long round of one holds up no other.
func (r *Reviewer) Run(ctx context.Context) error {
	var jobs sync.WaitGroup
	jobs.Go(func() { wait.UntilWithContext(ctx, r.bindings.sweep, pollEvery) })
	jobs.Go(func() { wait.UntilWithContext(ctx, r.endExpired, pollEvery) })
	jobs.Go(func() { wait.UntilWithContext(ctx, r.pods.sweep, lookAtPodsEvery) })
	jobs.Go(func() { r.followed.run(ctx) })
	jobs.Go(func() { r.rechecker.run(ctx) })
	jobs.Wait()
	return nil
}
