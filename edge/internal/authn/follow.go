package authn

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// A token stays followed, and so in memory, for idleFor after its last request.
	idleFor = time.Hour
	// maxFollowed bounds the tokens that are followed without an open watch, and the streams that all of them take.
	maxFollowed = 512
	// A token that was just reviewed is left alone for settleTime, in which it mostly gets a right.
	settleTime = 2 * time.Second
	lookEvery  = 5 * time.Second
	// pollEvery is for a token that the cloud does not follow.
	pollEvery = 15 * time.Second
)

// followers has the cloud say when a token in use is revoked. A pod's token needs
// none of that while it has a right: the cloud ends the right when the pod goes.
type followers struct {
	// Fixed.
	authenticator *Authenticator
	streams       *semaphore.Weighted
	background    *serve.Background

	mu    sync.Mutex
	byKey map[string]*follower
}

type follower struct {
	key, token string
	// watches is under the followers' mutex.
	watches int
}

func newFollowers(a *Authenticator) *followers {
	return &followers{authenticator: a, streams: semaphore.NewWeighted(maxFollowed), background: serve.NewBackground(), byKey: map[string]*follower{}}
}

// follow is for a token that has just been used.
func (all *followers) follow(key, token string) {
	if c, found := all.authenticator.callers.get(key); !found || !all.needed(&c) {
		return
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	all.obtain(key, token)
}

func (all *followers) watch(ctx context.Context, key, token string) {
	all.mu.Lock()
	defer all.mu.Unlock()
	f := all.obtain(key, token)
	f.watches++
	context.AfterFunc(ctx, func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		f.watches--
	})
}

// obtain returns a token's follower, which it starts if need be. The caller holds mu.
func (all *followers) obtain(key, token string) *follower {
	f := all.byKey[key]
	if f != nil {
		return f
	}
	f = &follower{key: key, token: token}
	if all.background.Go(func() { all.run(all.background.Context(), f) }) {
		all.byKey[key] = f
	}
	return f
}

func (all *followers) needed(c *caller) bool {
	a := all.authenticator
	return !c.Tracked || a.verifier.withdrawn(c.SignedBy) || !a.options.HoldsRight(c.Identity)
}

// wanted says whether a token has to be followed now.
func (all *followers) wanted(f *follower) bool {
	a := all.authenticator
	c, found := a.callers.get(f.key)
	if !found || !all.needed(&c) {
		return false
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	// Beyond the bound, a token still gets one review for its request.
	hasRoom := len(all.byKey) <= maxFollowed || c.usedAt.Sub(c.reviewedAt) > pollEvery
	return f.watches > 0 || hasRoom && time.Since(c.usedAt) < idleFor && !c.expired(a.options.Contact.Now())
}

// retire says whether the follower has ended, which it does once it has no watch.
func (all *followers) retire(f *follower) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	if f.watches > 0 {
		return false
	}
	delete(all.byKey, f.key)
	return true
}

func (all *followers) run(ctx context.Context, f *follower) {
	options := all.authenticator.options
	c, _ := all.authenticator.callers.get(f.key)
	for pause := time.Until(c.reviewedAt.Add(settleTime)); sleep(ctx, pause); {
		pause = lookEvery
		switch {
		case !all.wanted(f):
			if all.retire(f) {
				return
			}
		case options.Contact.IsLost():
			limited, cancel := context.WithTimeout(ctx, time.Minute)
			_ = options.Contact.Await(limited) // then it is seen whether it is still wanted
			cancel()
			pause = 0
		default:
			pause = all.attend(ctx, f)
		}
	}
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// attend reviews a token, and has the cloud follow it for as long as one stream lasts. It returns the pause before the next.
func (all *followers) attend(ctx context.Context, f *follower) time.Duration {
	a := all.authenticator
	hasStream := all.streams.TryAcquire(1)
	if hasStream {
		defer all.streams.Release(1)
	}
	stream, err := a.options.Uplink.Open(ctx, &protocol.Review{Token: f.token, Follow: hasStream})
	if err != nil {
		return all.after(f, err)
	}
	defer stream.Close()
	verdict, err := uplink.Expect[*protocol.Verdict](ctx, stream)
	if err != nil {
		return all.after(f, err)
	}
	if a.learn(Credential{Token: f.token}, verdict) == nil {
		return 0
	}
	if !verdict.Followed {
		return pollEvery
	}
	for ctx.Err() == nil && all.wanted(f) {
		if _, err := stream.TryNext(); err != nil {
			return all.after(f, err)
		}
		select {
		case <-stream.Ready():
		case <-time.After(lookEvery):
		case <-ctx.Done():
		}
	}
	return 0
}

// after acts on the end of a stream.
func (all *followers) after(f *follower, err error) time.Duration {
	a := all.authenticator
	switch {
	case protocol.CallerGone.Is(err):
		a.refuse(f.token)
		return 0
	case a.options.Contact.IsLost():
		return 0
	case protocol.Unavailable.Is(err):
		return lookEvery
	}
	return settleTime
}
