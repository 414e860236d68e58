package differential

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/webhook"
)

var (
	seed     = flag.Uint64("seed", 1, "seed of the policies and the requests")
	requests = flag.Int("requests", 480, "how many requests to make through the edge, rounded up to whole rounds")
)

const (
	callersPerRound = 12
	// Each caller makes its offline requests twice: before the restart and after it.
	onlinePerCaller, offlinePerCaller = 24, 8
	requestsPerRound                  = callersPerRound * (onlinePerCaller + 2*offlinePerCaller)
	// With few resources in a round, its rules and its requests meet often.
	resourcesPerRound = 3
)

// system is what all rounds share.
type system struct {
	*site.Site
	hook      *webhook.Server
	edge      *relay.Edge
	resources []resource
}

// A round depends on nothing but the seed and its number, so -run can pick one out.
func TestEdgeGivesEachCallerWhatTheApiserverDoesAndNoMore(t *testing.T) {
	shared := startSystem(t)
	total := tally{}
	for number := 1; (number-1)*requestsPerRound < *requests; number++ {
		t.Run(fmt.Sprint("round-", number), func(t *testing.T) { newRound(shared.in(t), number, total).run() })
	}
	total.check(t)
}

func startSystem(t *testing.T) system {
	binaries, err := relay.Build(t.Context(), t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	hook, err := webhook.Start(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(hook.Close)
	s := site.New(t, nil, binaries, hook.Flags...)
	resources := createData(s)
	return system{s, hook, s.Edge(s.Cloud(), "edge"), resources}
}

// in returns the system for use in a subtest.
func (s system) in(t *testing.T) system {
	s.Site = new(*s.Site)
	s.T = t
	return s
}

// awaitHeld reads everything through the edge as an administrator, until it has all that the cluster has.
func (s system) awaitHeld() {
	for _, r := range s.resources {
		all := request{resource: r, verb: list}
		s.Eventually("the edge to hold all "+r.plural, func() error {
			got, want := read(s.T.Context(), s.edge.API, all), read(s.T.Context(), s.Cluster, all)
			return site.Expect(len(want.Objects) > 0 && slices.Equal(got.Objects, want.Objects), "got %s, want %s", got, want)
		})
	}
}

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
	r := &round{system: s, number: number, policy: randomPolicy(random, users, resources), total: total}
	for _, u := range users {
		for _, c := range createCallers(s.Site, s.hook, s.edge.Name, u) {
			r.sessions = append(r.sessions, r.newSession(random, c, resources))
		}
	}
	s.Must(site.Expect(len(r.sessions) == callersPerRound, "the users have %d tokens, not %d", len(r.sessions), callersPerRound))
	return r
}

func (r *round) newSession(random *rand.Rand, c caller, resources []resource) *session {
	apiserver := r.Cluster.As(c.token)
	r.Eventually("the token of "+c.String(), func() error { return apiserver.Get(r.T.Context(), "/api").Err() })
	s := &session{caller: c, edge: r.edge.API.As(c.token), oracle: newOracle(apiserver)}
	for range onlinePerCaller {
		s.online = append(s.online, randomRequest(random, resources))
	}
	s.offline = exactly(random, offlinePerCaller/2, s.online...)
	for len(s.offline) < offlinePerCaller {
		s.offline = append(s.offline, randomRequest(random, resources))
	}
	return s
}

// The test still reaches the apiserver while the edge does not. As the policy is fixed,
// what a caller can read there is what they could read before the link was cut.
func (r *round) run() {
	defer func() {
		if r.T.Failed() {
			r.T.Logf("-seed=%d, round %d, has this policy:\n%s", *seed, r.number, r.policy)
		}
	}()
	installPolicy(r.Site, r.hook, r.policy)
	r.Mend(r.edge)
	r.play(online)
	r.Cut(r.edge)
	r.play(offline)
	r.Crash(r.edge.Process)
	r.play(restarted)
	for _, s := range r.sessions {
		r.Must(s.oracle.failure)
	}
}

// play has all callers make their requests, side by side.
func (r *round) play(p phase) {
	r.awaitHeld()
	outcomes := make([][]outcome, len(r.sessions))
	var callers sync.WaitGroup
	for i, s := range r.sessions {
		callers.Go(func() { outcomes[i] = s.play(r.T.Context(), p) })
	}
	callers.Wait()
	for _, o := range slices.Concat(outcomes...) {
		r.total.add(p, o.edge)
		if o.violation != nil {
			r.T.Errorf("%s, %s, GET %s: %v", p, o.caller, o.request, o.violation)
		}
	}
}
