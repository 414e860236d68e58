package gate

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/authz"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// A denial is remembered just long enough to keep a caller's retries off the link.
	denialTime = 2 * time.Second
	maxDenials = 1024
	// reviewTimeout bounds a review on a link that is alive but slow.
	reviewTimeout = time.Minute
	shortWait     = 2 * time.Second
)

type answer struct {
	admission *admission
	err       error
}

// flight is a review under way. Its answer is set before done is closed.
type flight struct {
	question string
	done     chan struct{}
	answer   answer
}

// reviews asks the cloud, once for all who ask the same at the same time.
// A review goes on if they give up, so that its answer is there for the next.
type reviews struct {
	// Fixed.
	authn *authn.Authenticator
	authz *authz.Authorizer
	// Wrong tokens are remembered apart, so that a flood of them pushes out nothing else.
	forbidden, unauthorized *cache.LRUExpireCache
	background              *serve.Background

	mu      sync.Mutex
	flights map[string]*flight
}

func newReviews(authenticator *authn.Authenticator, authorizer *authz.Authorizer) *reviews {
	return &reviews{
		authn: authenticator, authz: authorizer, background: serve.NewBackground(), flights: map[string]*flight{},
		forbidden: cache.NewLRUExpireCache(maxDenials), unauthorized: cache.NewLRUExpireCache(maxDenials),
	}
}

// begin returns where the answer will come, unless ctx ends first.
func (r *reviews) begin(ctx context.Context, q question) <-chan answer {
	answers := make(chan answer, 1)
	r.background.Go(func() { answers <- r.awaitExchanged(ctx, q) })
	return answers
}

func (r *reviews) awaitExchanged(ctx context.Context, q question) answer {
	exchanged, err := exchange(ctx, r.authn, q.credential)
	if err != nil {
		return answer{err: err}
	}
	found := r.await(ctx, question{exchanged, q.verb, q.scope})
	if found.err != nil || exchanged == q.credential {
		return found
	}
	// Others may share the answer.
	own := *found.admission
	own.exchanged = exchanged
	return answer{admission: &own}
}

func (r *reviews) await(ctx context.Context, q question) answer {
	credential := r.authn.Key(q.credential)
	asked := credential
	if q.scope != nil {
		asked += " " + q.verb + " " + q.scope.String()
	}
	if _, recent := r.unauthorized.Get(credential); recent {
		return answer{err: &Denied{}}
	}
	if denied, recent := r.forbidden.Get(asked); recent {
		return answer{err: denied.(*Denied)} //nolint:forcetypeassert // nothing else is stored
	}
	// A stranger has one review at a time, whatever it asks. If that accepts it, it is no stranger for the others.
	if r.authn.Stranger(q.credential) {
		first := r.share(ctx, credential, asked, q)
		denied, isDenied := errors.AsType[*Denied](first.answer.err)
		if accepted := first.answer.err == nil || isDenied && denied.User != ""; first.question == asked || !accepted {
			return first.answer
		}
	}
	return r.share(ctx, asked, asked, q).answer
}

// share joins the flight with a key, or makes it.
func (r *reviews) share(ctx context.Context, key, asked string, q question) *flight {
	r.mu.Lock()
	f, joined := r.flights[key]
	if !joined {
		f = &flight{question: asked, done: make(chan struct{})}
		r.flights[key] = f
	}
	r.mu.Unlock()
	if joined {
		select {
		case <-f.done:
			return f
		case <-ctx.Done():
			return &flight{answer: answer{err: fmt.Errorf("%w: %w", ErrUndecided, ctx.Err())}}
		}
	}
	f.answer.admission, f.answer.err = r.review(q, asked)
	r.mu.Lock()
	delete(r.flights, key)
	r.mu.Unlock()
	close(f.done)
	return f
}

func (r *reviews) review(q question, asked string) (*admission, error) {
	ctx, cancel := context.WithTimeout(r.background.Context(), reviewTimeout)
	defer cancel()
	var scope protocol.Scope
	if q.scope != nil {
		scope = q.scope.Scope()
	}
	principal, verdict, err := r.authn.Review(ctx, q.credential, q.verb, scope)
	switch {
	case protocol.TooMany.Is(err):
		return nil, err
	case err != nil:
		return nil, fmt.Errorf("%w: %w", ErrUndecided, err)
	case principal == nil:
		r.unauthorized.Add(r.authn.Key(q.credential), true, denialTime)
		return nil, &Denied{}
	case q.scope == nil:
		return &admission{principal: principal, permit: &authz.Permit{}}, nil
	case len(verdict.Verbs) == 0:
		denied := &Denied{User: principal.User, Reason: verdict.Reason}
		r.forbidden.Add(asked, denied, denialTime)
		return nil, denied
	}
	permit := r.authz.Learn(principal, q.verb, q.scope, verdict)
	if permit == nil {
		return nil, fmt.Errorf("%w: the cloud has answered another question", ErrUndecided)
	}
	return &admission{principal: principal, permit: permit}, nil
}

// renew uses a token at hand, in the background, to replace its identity's older grants, which expire.
func (r *reviews) renew(credential authn.Credential, principal *authn.Principal) {
	if credential.AsNode {
		return
	}
	due := r.authz.Renewals(principal)
	if len(due) == 0 {
		return
	}
	r.background.Go(func() {
		for _, renewal := range due {
			r.await(r.background.Context(), question{credential, renewal.Verb, renewal.Scope}) // what it learns is stored
		}
	})
}
