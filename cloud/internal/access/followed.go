package access

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/limit"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// The cloud follows so many tokens in all, and for one node. A node polls for the rest.
const maxFollowed, maxFollowedEach = 1 << 16, 1024

// followedTokens are those whose end only a TokenReview shows. Each is reviewed once for all nodes that follow it.
type followedTokens struct {
	tokens *tokens
	slots  *limit.Slots

	mu      sync.Mutex
	byToken map[string]*followedToken
}

type followedToken struct {
	status     *authenticationv1.TokenReviewStatus
	answeredAt time.Time
	// dueAt is zero while a review is under way.
	dueAt   time.Time
	streams map[*exchange.Stream]struct{}
}

func newFollowedTokens(t *tokens) *followedTokens {
	return &followedTokens{tokens: t, slots: limit.NewSlots("tokens followed", maxFollowed, "", maxFollowedEach, ""), byToken: map[string]*followedToken{}}
}

// review answers from the last round where it can, as a fleet that shares a token may reconnect at once.
func (f *followedTokens) review(ctx context.Context, token string) (*authenticationv1.TokenReviewStatus, error) {
	if status := f.recent(token); status != nil {
		return status, nil
	}
	return f.tokens.review(ctx, token)
}

func (f *followedTokens) recent(token string) *authenticationv1.TokenReviewStatus {
	f.mu.Lock()
	defer f.mu.Unlock()
	if t := f.byToken[token]; t != nil && time.Since(t.answeredAt) < pollEvery {
		return t.status
	}
	return nil
}

// follow has a stream refused when the apiserver no longer gives this status. It says whether there was room.
func (f *followedTokens) follow(s *exchange.Stream, token string, status *authenticationv1.TokenReviewStatus) bool {
	release, err := f.slots.Take(s.Node)
	if err != nil {
		return false
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	t := f.byToken[token]
	if t == nil {
		t = &followedToken{status: status, answeredAt: time.Now(), dueAt: time.Now().Add(pollEvery), streams: map[*exchange.Stream]struct{}{}}
		f.byToken[token] = t
	}
	t.streams[s] = struct{}{}
	s.OnEnd(func() {
		release()
		f.leave(s, token, t)
	})
	return true
}

func (f *followedTokens) leave(s *exchange.Stream, token string, t *followedToken) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(t.streams, s)
	if len(t.streams) == 0 && f.byToken[token] == t {
		delete(f.byToken, token)
	}
}

func (f *followedTokens) run(ctx context.Context) {
	checks := newLane(atOnce)
	defer checks.wait()
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		for token, t := range f.takeDue() {
			checks.start(ctx, func() { f.check(ctx, token, t) })
		}
	}, planEvery)
}

func (f *followedTokens) takeDue() map[string]*followedToken {
	f.mu.Lock()
	defer f.mu.Unlock()
	due := map[string]*followedToken{}
	for token, t := range f.byToken {
		if !t.dueAt.IsZero() && time.Now().After(t.dueAt) {
			t.dueAt = time.Time{}
			due[token] = t
		}
	}
	return due
}

func (f *followedTokens) check(ctx context.Context, token string, t *followedToken) {
	asked := time.Now()
	status, err := f.tokens.review(ctx, token)
	var ended error
	switch {
	case err != nil:
	case !status.Authenticated:
		ended = protocol.CallerGone.Because("the apiserver no longer takes the token")
	case !reflect.DeepEqual(userOf(status.User), userOf(t.status.User)):
		ended = protocol.Interrupted.Because("the token's user or groups have changed")
	}
	f.mu.Lock()
	t.dueAt = asked.Add(pollEvery)
	if err == nil {
		t.answeredAt = asked
	}
	var streams []*exchange.Stream
	if ended != nil {
		streams = slices.Collect(maps.Keys(t.streams))
		if f.byToken[token] == t {
			delete(f.byToken, token)
		}
	}
	f.mu.Unlock()
	for _, s := range streams {
		s.Refuse(ended)
	}
}
