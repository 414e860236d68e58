package e2e

import (
	"net/http"
	"slices"
	"testing"
)

func TestLocalAnswersCarryTheDeprecationWarning(t *testing.T) {
	s, _, edge := newRelay(t)
	crd := s.CRD("mice")
	s.Do(s.Cluster.With("Content-Type", "application/json-patch+json"), http.MethodPatch, crd.Definition,
		`[{"op":"add","path":"/spec/versions/0/deprecated","value":true},{"op":"add","path":"/spec/versions/0/deprecationWarning","value":"use \"v2\", please"}]`)
	s.Until("the apiserver to warn", func() bool {
		answer := s.Cluster.Get(t.Context(), crd.Path)
		return answer.OK() && answer.Header.Get("Warning") != ""
	})
	s.Create(crd.Path, "%s", crd.Object("one", ""))
	// stale is how many warnings of the node's own come first.
	expectWarnings := func(stale int) {
		t.Helper()
		for _, collection := range []string{crd.Path, s.Path("endpoints"), s.Path("configmaps")} {
			want := s.Get(s.Cluster, collection).Header["Warning"]
			for _, got := range []http.Header{
				s.Get(edge.API, collection).Header, edge.API.Get(t.Context(), collection+"/one").Header, s.Watch(edge.API, collection).Header,
			} {
				if len(got["Warning"]) < stale || !slices.Equal(got["Warning"][stale:], want) {
					t.Errorf("%s has the warnings %q, and at the apiserver %q", collection, got["Warning"], want)
				}
			}
		}
	}
	expectWarnings(0)
	edge.Link.Cut()
	s.Crash(edge.Process)
	expectWarnings(1)
}
