package core

import (
	"strings"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// slowLink carries 32 kB a second.
var slowLink = faultlink.Conditions{BitsPerSecond: 256_000}

// crashOffline is kill -9, and a start without the link.
func crashOffline(s *site.Site, edge *relay.Edge) {
	s.T.Helper()
	edge.Link.Cut()
	s.Crash(edge.Process)
}

// crossing is the bytes that cross a node's link while something is done.
func crossing(edge *relay.Edge, do func()) int64 {
	before := edge.Link.Bytes()
	do()
	return edge.Link.Bytes() - before
}

// follow lists, and watches from there, as an informer does.
func follow(s *site.Site, c api.Client, uri string) *api.Watch {
	s.T.Helper()
	return s.Watch(c, api.Query(uri, "resourceVersion=%d", s.Get(c, uri).Version()))
}

// expectSame checks at the first try that a list has the cluster's items.
func expectSame(s *site.Site, c api.Client, uri string) {
	s.T.Helper()
	got := s.Get(c, uri)
	want := s.Get(s.Cluster, uri)
	if got.Get("items").Raw != want.Get("items").Raw {
		s.T.Fatalf("%s has %q, and in the cluster %q, or their content differs", uri, site.Names(got), site.Names(want))
	}
}

// awaitComplaint waits until the log and the health check both have a text.
func awaitComplaint(s *site.Site, edge *relay.Edge, text string) {
	s.T.Helper()
	s.AwaitLog(edge, text)
	s.Eventually("the health check to say "+text, func() error {
		health := edge.Admin.Get(s.T.Context(), "/healthz?verbose")
		return site.Expect(strings.Contains(string(health.Body), text), "it says %s", health)
	})
}

// reader is a caller of its own, who may read the test's ConfigMaps.
func reader(s *site.Site, edge *relay.Edge, name string) api.Client {
	s.T.Helper()
	account, _ := s.Reader(name, "configmaps")
	return edge.API.As(account.Token)
}

// storedBytes stops a node, and returns the size of its files.
func storedBytes(s *site.Site, edge *relay.Edge) int64 {
	s.T.Helper()
	s.Must(edge.Stop())
	return s.Files(edge.DataDir).Bytes()
}
