package site

import (
	"net/url"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/relay"
)

// Views are the views in a node's status. Asking wakes none.
func (s *Site) Views(edge *relay.Edge) []gjson.Result {
	s.T.Helper()
	return s.Get(edge.Admin, "/status").Get("views").Array()
}

// View is the status of the view that has exactly a list's scope. It does not exist if the node has none.
func (s *Site) View(edge *relay.Edge, uri string) gjson.Result {
	s.T.Helper()
	want, err := url.QueryUnescape(uri)
	s.Must(err)
	for _, view := range s.Views(edge) {
		if scope, err := url.QueryUnescape(view.Get("scope").Str); err == nil && scope == want {
			return view
		}
	}
	return gjson.Result{}
}

// AwaitView waits until a view is live, stale or dormant.
func (s *Site) AwaitView(edge *relay.Edge, uri, state string) {
	s.T.Helper()
	s.Eventually(uri+" to be "+state, func() error {
		return Expect(s.View(edge, uri).Get("state").Str == state, "the views are %.2000s", s.Get(edge.Admin, "/status").Get("views").Raw)
	})
}

// Forwarded counts the requests that the apiserver has answered for a node.
func (s *Site) Forwarded(edge *relay.Edge) float64 {
	return s.Metric(edge.Admin, "metarelay_edge_answers_total", "apiserver")
}
