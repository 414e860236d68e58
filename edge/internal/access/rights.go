package access

import (
	"bytes"
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// maxRights bounds the stored rights. Whoever has the most loses the one unused for longest.
	maxRights = 1536
	holdRetry = 5 * time.Second
)

// right is what one identity may do in one scope. Only its times change.
type right struct {
	Identity string         `json:"identity"`
	Scope    protocol.Scope `json:"scope"`
	Verbs    []string       `json:"verbs"`
	Grant    []byte         `json:"grant"`
	// Given is when the grant came, in Unix seconds.
	Given int64 `json:"given"`

	selector *selector.Selector
	// lost is closed when the right ends. A successor with no fewer verbs inherits it.
	lost              chan struct{}
	release           context.CancelFunc
	usedAt, renewedAt time.Time
}

func (r *right) key() string { return r.Identity + " " + r.selector.String() }

// covers is stricter than containment: to an authorizer, a request for all
// namespaces is that, even if a field selector narrows it to one.
func (r *right) covers(scope *selector.Selector) bool {
	return r.selector.Contains(scope) && (r.Scope.Namespace == "" || r.Scope.Namespace == scope.Scope().Namespace)
}

func (r *right) allows(verb string) bool { return slices.Contains(r.Verbs, verb) }

func (g *Guard) allRights() iter.Seq[*right] {
	return func(yield func(*right) bool) {
		for _, rights := range g.rights {
			for _, r := range rights {
				if !yield(r) {
					return
				}
			}
		}
	}
}

// learn stores a verdict, and returns the permit that it gives, if any.
func (g *Guard) learn(q question, verdict *protocol.Verdict) (permit *Permit, err error) {
	g.change(func(changes *changes) {
		g.lastOnline = time.Now()
		c := g.learnCaller(q, verdict, changes)
		if c == nil {
			return
		}
		if len(verdict.Verbs) > 0 {
			r := &right{Identity: c.Identity, Scope: verdict.Scope, Verbs: verdict.Verbs, Grant: verdict.Grant, Given: time.Now().Unix()}
			if r.selector, err = selector.Parse(r.Scope); err != nil {
				return
			}
			g.putRight(r, changes)
		}
		if q.scope == nil || len(verdict.Verbs) > 0 {
			permit = g.permit(c.User, []string{c.Identity}, q.scope, q.verb)
		}
	})
	return permit, err
}

func (g *Guard) putRight(r *right, changes *changes) {
	r.lost, r.usedAt = make(chan struct{}), time.Now()
	for _, old := range g.rights[r.Identity] {
		if old.Scope != r.Scope {
			continue
		}
		if slices.Equal(old.Verbs, r.Verbs) && bytes.Equal(old.Grant, r.Grant) {
			return
		}
		if !slices.ContainsFunc(old.Verbs, func(verb string) bool { return !r.allows(verb) }) {
			r.lost, old.lost = old.lost, r.lost
		}
		g.dropRight(old, changes)
		break
	}
	if g.rightCount >= maxRights {
		most := slices.MaxFunc(slices.Collect(maps.Values(g.rights)), func(a, b []*right) int { return len(a) - len(b) })
		g.dropRight(slices.MinFunc(most, func(a, b *right) int { return a.usedAt.Compare(b.usedAt) }), changes)
	}
	g.addRight(r)
	g.hold(r)
	changes.set(store.Rights, r.key(), encode(r))
}

func (g *Guard) addRight(r *right) {
	g.rights[r.Identity] = append(g.rights[r.Identity], r)
	g.rightCount++
}

func (g *Guard) dropRight(r *right, changes *changes) {
	i := slices.Index(g.rights[r.Identity], r)
	if i < 0 {
		return
	}
	if g.rights[r.Identity] = slices.Delete(g.rights[r.Identity], i, i+1); len(g.rights[r.Identity]) == 0 {
		delete(g.rights, r.Identity)
	}
	g.rightCount--
	if close(r.lost); r.release != nil {
		r.release()
	}
	changes.set(store.Rights, r.key(), nil)
}

// hold keeps a right under the cloud's watch, on every connection. The caller holds mu.
func (g *Guard) hold(r *right) {
	if r.release != nil {
		return
	}
	var ctx context.Context
	ctx, r.release = context.WithCancel(g.ctx)
	g.start(func() {
		for g.uplink.AwaitOnline(ctx) == nil {
			verdict, err := g.awaitChange(ctx, r)
			if err == nil || protocol.EndsGrant(err) {
				g.revise(r, verdict, err)
				return
			}
			if !errors.Is(err, uplink.ErrOffline) {
				select {
				case <-time.After(holdRetry):
				case <-ctx.Done():
				}
			}
		}
	})
}

func (g *Guard) awaitChange(ctx context.Context, r *right) (*protocol.Verdict, error) {
	stream, err := g.uplink.Open(ctx, &protocol.Hold{Grant: r.Grant, Verbs: r.Verbs})
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	return uplink.Expect[*protocol.Verdict](ctx, stream)
}

// revise gives a right the verbs that the cloud has found, or ends it.
func (g *Guard) revise(r *right, verdict *protocol.Verdict, refusal error) {
	g.change(func(changes *changes) {
		if !slices.Contains(g.rights[r.Identity], r) {
			return
		}
		if refusal == nil && len(verdict.Verbs) > 0 {
			g.putRight(&right{Identity: r.Identity, Scope: r.Scope, Verbs: verdict.Verbs, Grant: r.Grant, Given: r.Given, selector: r.selector}, changes)
			return
		}
		klog.InfoS("A caller has lost a right", "scope", r.selector.String(), "cause", refusal)
		if protocol.CallerGone.Is(refusal) {
			g.endIdentity(r.Identity, changes)
		}
		// After the CA was replaced, callers are reviewed anew, and their views wait for that.
		if !protocol.ForeignGrant.Is(refusal) {
			g.revoke(r, changes)
		}
		g.dropRight(r, changes)
	})
}

func (g *Guard) endIdentity(identity string, changes *changes) {
	for hash, c := range g.callers {
		if c.Identity == identity && !c.Ended {
			g.endCaller(hash, c, changes)
		}
	}
}

// For returns a grant on which a view of the scope can be held, or nil.
func (g *Guard) For(scope *selector.Selector) []byte {
	g.mu.Lock()
	defer g.mu.Unlock()
	var best *right
	for r := range g.allRights() {
		if r.selector.Contains(scope) && scope.ReadableWith(r.Verbs) && (best == nil || r.usedAt.After(best.usedAt)) {
			best = r
		}
	}
	if best == nil {
		return nil
	}
	return best.Grant
}

// AsNode asks for the node's own right to hold a scope.
func (g *Guard) AsNode(ctx context.Context, scope *selector.Selector) error {
	credential := Credential{AsNode: true}
	_, err := g.ask(ctx, question{credential, g.hash(credential), "list", scope})
	return err
}

// Refused ends the right whose grant the cloud did not take.
func (g *Guard) Refused(grant []byte, refusal error) {
	g.mu.Lock()
	rights := slices.Collect(g.allRights())
	g.mu.Unlock()
	for _, r := range rights {
		if bytes.Equal(r.Grant, grant) {
			g.revise(r, nil, refusal)
		}
	}
}

// Touches says whether anybody may read any part of the scope.
func (g *Guard) Touches(scope *selector.Selector) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	for r := range g.allRights() {
		if r.selector.Overlaps(scope) {
			return true
		}
	}
	return false
}

// revoke drops a right that was taken away, as opposed to one that was replaced or forgotten.
func (g *Guard) revoke(r *right, changes *changes) {
	g.dropRight(r, changes)
	g.revoked[r.selector.GVR()] = struct{}{}
	select {
	case g.shrunk <- struct{}{}:
	default:
	}
}

// Shrunk signals that Revoked has something to tell.
func (g *Guard) Shrunk() <-chan struct{} { return g.shrunk }

// Revoked returns the resources to which rights were taken away since the last call.
func (g *Guard) Revoked() sets.Set[schema.GroupVersionResource] {
	g.mu.Lock()
	defer g.mu.Unlock()
	revoked := g.revoked
	g.revoked = sets.New[schema.GroupVersionResource]()
	return revoked
}
