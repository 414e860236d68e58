// Package access decides, for each read, whether its caller may have it. The
// apiserver's answers are stored, so known callers never wait for the link, and
// the cloud says when one no longer holds. A token itself is never stored.
package access

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/limit"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// A denial is remembered just long enough to keep a caller's retries off the link.
	denialTime = 2 * time.Second
	maxDenials = 1024
	// shortWait is how long the link is given where the offline rules would allow the read.
	shortWait = 2 * time.Second
	// reviewTimeout bounds a review on a link that is alive but slow.
	reviewTimeout              = time.Minute
	maxToken                   = 64 << 10
	maxReviews, maxReviewsEach = 512, 256
)

// Credential is what a request came with.
type Credential struct {
	Token string
	// AsNode marks a request at the plain endpoint.
	AsNode bool
}

// Denied is a refusal. If Unverified is set, the apiserver could not be asked, and that is why.
type Denied struct {
	// User is empty if the caller is not known.
	User       string
	Reason     string
	Unverified error
}

func (d *Denied) Error() string {
	if d.User == "" {
		return "the token is not accepted"
	}
	return fmt.Sprintf("user %q may not read this", d.User)
}

// Permit allows one read.
type Permit struct {
	User string
	// Only, if not nil, confines a get to an object that lies in one of these scopes.
	Only []*selector.Selector
	// Lost is closed when the right behind the permit ends.
	Lost <-chan struct{}
}

// Options are a guard's settings.
type Options struct {
	NodeName string
	// Key makes the stored hashes of tokens useless on their own.
	Key []byte
	// Grace is how long after its expiry a token still works in an outage.
	Grace time.Duration
	// LastOnline is when the node last heard from the cloud before it started.
	LastOnline time.Time
	// Keys returns the cluster's JSON Web Key Set, or nil.
	Keys func() []byte
}

// Guard holds the callers and their rights.
type Guard struct {
	// Fixed.
	options Options
	store   *store.Store
	uplink  *uplink.Uplink
	denials *cache.LRUExpireCache
	asking  singleflight.Group
	reviews *limit.Slots
	shrunk  chan struct{}
	ctx     context.Context
	cancel  context.CancelFunc
	jobs    sync.WaitGroup

	// saving makes changes reach the store in the order in which they were made. It is taken before mu.
	saving sync.Mutex

	mu         sync.Mutex
	callers    map[string]*caller
	rights     map[string][]*right // by identity
	rightCount int
	revoked    sets.Set[schema.GroupVersionResource]
	lastOnline time.Time
}

// NewGuard loads what the node knew.
func NewGuard(options Options, s *store.Store, u *uplink.Uplink) *Guard {
	g := &Guard{
		options: options, store: s, uplink: u, denials: cache.NewLRUExpireCache(maxDenials), shrunk: make(chan struct{}, 1),
		reviews: limit.NewSlots("reviews under way", maxReviews, "", maxReviewsEach, ""),
		callers: map[string]*caller{}, rights: map[string][]*right{}, lastOnline: options.LastOnline,
		revoked: sets.New[schema.GroupVersionResource](),
	}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	g.load()
	return g
}

// Run keeps the rights under the cloud's watch until ctx ends.
func (g *Guard) Run(ctx context.Context) error {
	g.mu.Lock()
	for r := range g.allRights() {
		g.hold(r)
	}
	g.mu.Unlock()
	<-ctx.Done()
	g.mu.Lock()
	g.cancel()
	g.mu.Unlock()
	g.jobs.Wait()
	return nil
}

// start runs a background job. The caller holds mu.
func (g *Guard) start(job func()) {
	if g.ctx.Err() == nil {
		g.jobs.Go(job)
	}
}

// Authorize allows a read or says why not. With no scope, it only asks who the caller is.
func (g *Guard) Authorize(ctx context.Context, credential Credential, verb string, scope *selector.Selector) (*Permit, error) {
	if len(credential.Token) > maxToken {
		return nil, fmt.Errorf("the token is %w of %d bytes", protocol.ErrTooLarge, maxToken)
	}
	q := question{credential, g.hash(credential), verb, scope}
	if permit := g.known(q); permit != nil {
		return permit, nil
	}
	if denied, recent := g.denials.Get(q.key()); recent && g.uplink.Online() {
		return nil, denied.(error) //nolint:forcetypeassert // nothing else is stored
	}
	patience := reviewTimeout
	if permit, _ := g.offline(q, 0); permit != nil {
		patience = shortWait
	}
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	permit, err := g.ask(limited, q)
	// A caller can end its own context and still read the answer, so that must not bring on the offline rules.
	if err == nil || isDenied(err) || ctx.Err() != nil || protocol.Unsupported.Is(err) || protocol.TooMany.Is(err) {
		return permit, err
	}
	permit, user := g.offline(q, g.options.Grace)
	if permit == nil {
		return nil, &Denied{User: user, Unverified: err}
	}
	if verb == "watch" {
		borrowed, lost := permit.Lost, make(chan struct{})
		permit.Lost = lost
		go func() {
			defer close(lost)
			g.confirm(ctx, q, borrowed)
		}()
	}
	return permit, nil
}

// confirm has a watch that the offline rules let in reviewed as soon as that can be
// done. It returns when the watch must end, or has.
func (g *Guard) confirm(ctx context.Context, q question, lost <-chan struct{}) {
	for confirmed := false; ; {
		var retry <-chan time.Time
		link, changed := g.uplink.State()
		if !confirmed && link.Online() {
			switch permit, err := g.ask(ctx, q); {
			case err == nil:
				confirmed, lost = true, permit.Lost
			case isDenied(err):
				return
			default:
				retry = time.After(holdRetry)
			}
		}
		select {
		case <-changed:
		case <-retry:
		case <-lost:
			return
		case <-ctx.Done():
			return
		}
	}
}

func isDenied(err error) bool {
	_, denied := errors.AsType[*Denied](err)
	return denied
}

type question struct {
	credential Credential
	hash       string
	verb       string
	scope      *selector.Selector
}

func (q question) key() string {
	if q.scope == nil {
		return q.hash
	}
	return q.hash + q.verb + q.scope.String()
}

// known allows what the apiserver has allowed before, and the cloud has not taken back.
func (g *Guard) known(q question) *Permit {
	g.mu.Lock()
	defer g.mu.Unlock()
	c := g.callers[q.hash]
	if c == nil || c.Ended || c.expired(0) {
		return nil
	}
	g.recheck(c, q)
	return g.permit(c.User, []string{c.Identity}, q.scope, q.verb)
}

// permit finds a right with one of the verbs that contains the scope.
func (g *Guard) permit(user string, identities []string, scope *selector.Selector, verbs ...string) *Permit {
	if scope == nil {
		return &Permit{User: user}
	}
	for _, identity := range identities {
		for _, r := range g.rights[identity] {
			if r.covers(scope) && slices.ContainsFunc(verbs, r.allows) {
				r.usedAt = time.Now()
				return &Permit{User: user, Lost: r.lost}
			}
		}
	}
	return nil
}

// offline applies the rules for when the apiserver cannot be asked: whoever may
// list a scope can learn all that is in it, so they may also get and watch there.
func (g *Guard) offline(q question, grace time.Duration) (permit *Permit, user string) {
	user, identities := g.recognise(q, grace)
	if user == "" {
		return nil, ""
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if permit = g.permit(user, identities, q.scope, q.verb, "list"); permit != nil || q.verb != "get" {
		return permit, user
	}
	var only []*selector.Selector
	for _, identity := range identities {
		for _, r := range g.rights[identity] {
			if r.allows("list") && r.selector.Overlaps(q.scope) {
				only = append(only, r.selector)
			}
		}
	}
	if only == nil {
		return nil, user
	}
	return &Permit{User: user, Only: only}, user
}

// ask has the cloud review a question, once for all who ask it at the same time.
// The review goes on if they give up, so that its answer is there for the next.
func (g *Guard) ask(ctx context.Context, q question) (*Permit, error) {
	answers := g.asking.DoChan(q.key(), func() (any, error) { return g.review(q) })
	select {
	case answer := <-answers:
		permit, _ := answer.Val.(*Permit)
		return permit, answer.Err
	case <-ctx.Done():
		return nil, fmt.Errorf("the cloud has not answered yet: %w", ctx.Err())
	}
}

// admitReview bounds the reviews of each known token, and of all others together.
func (g *Guard) admitReview(q question) (release func(), err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	asker := ""
	if c := g.callers[q.hash]; c != nil && !c.Ended {
		asker = c.Identity
	}
	return g.reviews.Take(asker)
}

func (g *Guard) review(q question) (*Permit, error) {
	ctx, cancel := context.WithTimeout(g.ctx, reviewTimeout)
	defer cancel()
	release, err := g.admitReview(q)
	if err != nil {
		return nil, err
	}
	defer release()
	review := &protocol.Review{Token: q.credential.Token, AsNode: q.credential.AsNode}
	if q.scope != nil {
		review.Verb, review.Scope = q.verb, q.scope.Scope()
	}
	verdict, err := uplink.Call[*protocol.Verdict](ctx, g.uplink, review)
	if err != nil {
		return nil, err
	}
	permit, err := g.learn(q, verdict)
	if permit == nil && err == nil {
		err = &Denied{User: verdict.User, Reason: verdict.Reason}
		g.denials.Add(q.key(), err, denialTime)
	}
	return permit, err
}
