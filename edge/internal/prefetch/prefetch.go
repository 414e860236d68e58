// Package prefetch has the node hold what the kubelet, kube-proxy and DNS will read after a reboot. They may have read it
// only before the move, before the node lost its database, or before their rights ended with the cloud's CA.
package prefetch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/edge/internal/overlay"
	"github.com/metarelay/metarelay/edge/internal/pods"
)

const (
	// maxWaiting is far above the agents on one node. The kubelet brings each a new token within the hour.
	maxWaiting = 16
	// The time until the next round. What the node holds already costs the link nothing.
	afterLoss, afterFailure, afterSuccess = 5 * time.Second, time.Minute, time.Hour
)

// Options are the prefetcher's parts.
type Options struct {
	Node   string
	Client *nodeclient.Client
	Pods   *pods.Table
	// Reach waits until the apiserver is within reach.
	Reach func(context.Context) error
}

// Prefetcher reads as they would.
type Prefetcher struct {
	// Fixed.
	Options
	issued chan string
	lost   chan struct{}

	namedHeld atomic.Bool

	mu sync.Mutex
	// tokens has, for each agent's account, the last token that all was fetched with.
	tokens map[string]string
}

// New returns one.
func New(options Options) *Prefetcher {
	return &Prefetcher{Options: options, issued: make(chan string, maxWaiting), lost: make(chan struct{}, 1), tokens: map[string]string{}}
}

// RightEnded hears that a caller has lost a right, which may have to be asked for anew.
func (p *Prefetcher) RightEnded() {
	select {
	case p.lost <- struct{}{}:
	default:
	}
}

// Run fetches until ctx ends.
func (p *Prefetcher) Run(ctx context.Context) error {
	next := time.Now()
	for p.awaitPods(ctx) == nil {
		select {
		case <-ctx.Done():
		case token := <-p.issued:
			p.fetchAs(ctx, token)
		case <-p.lost:
			if time.Until(next) > afterLoss {
				next = time.Now().Add(afterLoss)
			}
		case <-time.After(time.Until(next)):
			pause := p.round(ctx)
			next = time.Now().Add(pause)
		}
	}
	return nil
}

func (p *Prefetcher) awaitPods(ctx context.Context) error {
	if state := p.Pods.Current(); !state.Loaded {
		select {
		case <-state.Replaced:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// round returns the time until the next.
func (p *Prefetcher) round(ctx context.Context) time.Duration {
	named := p.Reach(ctx) == nil && p.fetchNamed(ctx)
	p.namedHeld.Store(named)
	if p.fetchAsAgents(ctx) && named {
		return afterSuccess
	}
	return afterFailure
}

// Lacking says what it has yet to fetch. It has the agents' tokens only once the kubelet has started, or has renewed them.
func (p *Prefetcher) Lacking() error {
	if !p.namedHeld.Load() {
		return errors.New("the node does not yet hold all that its pods name")
	}
	fetched := p.agents()
	for _, pod := range p.Pods.Current().Pods {
		user := "system:serviceaccount:" + pod.Namespace + ":" + pod.Account
		if len(pod.Running) > 0 && overlay.RoleOfUser(user) != overlay.Other && fetched[user] == "" {
			return fmt.Errorf("the node does not yet hold what the pod %s/%s reads at its start", pod.Namespace, pod.Name)
		}
	}
	return nil
}
