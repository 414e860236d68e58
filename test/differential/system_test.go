package differential

import (
	"slices"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/webhook"
)

// system is a cluster with its data, and one edge with a cloud of its own.
type system struct {
	*site.Site
	hook      *webhook.Server
	resources []resource
	edge      *relay.Edge
	// reviewsEachPod is the cloud's --review-each-pod. Without it, a policy must treat one account's pods alike.
	reviewsEachPod bool
}

// startSystems returns one system that reviews each pod and one that does not, in the same cluster.
func startSystems(t *testing.T) []system {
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
	// An edge's signing request is replaced after each restart, which would change the data under the callers.
	const noSigningRequests = "--controllers=*,-serving-certificates"
	return []system{
		{s, hook, resources, s.Edge(s.Cloud(noSigningRequests, "--review-each-pod"), "by-pod"), true},
		{s, hook, resources, s.Edge(s.Cloud(noSigningRequests), "by-account"), false},
	}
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

// localAnswers is how many reads the edge has answered from its own data since it started.
func (s system) localAnswers() int {
	return int(s.Metric(s.edge.Admin, "metarelay_edge_answers_total", `"node"`))
}
