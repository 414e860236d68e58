package differential

import (
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	callersPerRound = 12
	// Each caller makes its offline requests twice: before the restart and after it.
	onlinePerCaller, offlinePerCaller = 13, 6
	requestsPerRound                  = callersPerRound * (onlinePerCaller + 2*offlinePerCaller)
	// With few resources in a round, its rules and its requests meet often.
	resourcesPerRound = 2
)

// phase is the state of the edge while requests are made.
type phase string

const (
	online    phase = "online"
	offline   phase = "offline"
	restarted phase = "offline after a restart"
)

var phases = []phase{online, offline, restarted}

// round has fresh callers and a fixed policy, so that no answer depends on how fast a change is noticed.
type round struct {
	system
	number   int
	policy   policy
	sessions []*session
	total    tally
}

func newRound(s system, number int, total tally) *round {
	random := rand.New(rand.NewPCG(*seed, uint64(number)))
	users := newUsers(number)
	resources := exactly(random, resourcesPerRound, s.resources...)
	r := &round{system: s, number: number, policy: randomPolicy(random, users, resources, s.reviewsEachPod), total: total}
	for _, u := range users {
		for _, c := range createCallers(s.Site, s.hook, s.edge.Name, u) {
			r.sessions = append(r.sessions, r.newSession(random, c, resources))
		}
	}
	s.Must(site.Expect(len(r.sessions) == callersPerRound, "the users have %d tokens, not %d", len(r.sessions), callersPerRound))
	for i, own := range r.sessions {
		own.offline = offlineRequests(random, own, r.sessions[(i+1)%callersPerRound], resources)
	}
	return r
}

func (r *round) newSession(random *rand.Rand, c caller, resources []resource) *session {
	apiserver := r.Cluster.As(c.token)
	r.Eventually("the token of "+c.String(), func() error { return apiserver.Get(r.T.Context(), "/api").Err() })
	s := &session{caller: c, edge: r.edge.API.As(c.token), oracle: newOracle(apiserver)}
	for range onlinePerCaller {
		s.online = append(s.online, randomRequest(random, resources))
	}
	return s
}

// offlineRequests are in equal parts the caller's own online requests, new ones, and
// those of the next caller, who is often a pod of the same account.
func offlineRequests(random *rand.Rand, own, next *session, resources []resource) []request {
	const part = offlinePerCaller / 3
	requests := slices.Concat(exactly(random, part, own.online...), exactly(random, part, next.online...))
	for len(requests) < offlinePerCaller {
		requests = append(requests, randomRequest(random, resources))
	}
	return requests
}

// The test still reaches the apiserver while the edge does not. As the policy is fixed,
// what a caller can read there is what they could read before the link was cut.
func (r *round) run() {
	defer r.explainFailure()
	defer r.edge.Link.Mend()
	installPolicy(r.Site, r.hook, r.policy)
	r.AwaitOnline(r.edge)
	r.play(online)
	r.Cut(r.edge)
	r.play(offline)
	r.Crash(r.edge.Process)
	r.play(restarted)
	for _, s := range r.sessions {
		r.Must(s.oracle.failure)
	}
}

func (r *round) explainFailure() {
	if r.T.Failed() {
		r.T.Logf("-seed=%d, round %d, with --review-each-pod=%t, has this policy:\n%s", *seed, r.number, r.reviewsEachPod, r.policy)
	}
}

// play has all callers make their requests, side by side.
func (r *round) play(p phase) {
	r.awaitHeld()
	localBefore := r.localAnswers()
	bySession := make([][]outcome, len(r.sessions))
	var callers sync.WaitGroup
	for i, s := range r.sessions {
		callers.Go(func() { bySession[i] = s.play(r.T.Context(), p) })
	}
	callers.Wait()
	outcomes := slices.Concat(bySession...)
	r.total.add(p, outcomes, r.localAnswers()-localBefore)
	for _, o := range outcomes {
		if o.violation != nil {
			r.T.Errorf("%s, %s, GET %s: %v", p, o.caller, o.request, o.violation)
		}
	}
}
