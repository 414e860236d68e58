package e2e

import (
	"testing"

	"github.com/metarelay/metarelay/test/internal/faultlink"
)

func TestSchemasReadTogetherOverASlowLinkAreThereOffline(t *testing.T) {
	s, _, edge := newRelay(t)
	s.Get(edge.API, "/version")
	var schemas []readCase
	for _, group := range []string{"api/v1", "apis/apps/v1", "apis/batch/v1", "apis/networking.k8s.io/v1"} {
		schemas = append(schemas, readCase{uri: "/openapi/v3/" + group, accept: "application/json"})
	}
	edge.Link.Set(faultlink.Conditions{BitsPerSecond: 128_000})
	online := askAll(s, edge.API, schemas)
	s.Cut(edge)
	for i, offline := range askAll(s, edge.API, schemas) {
		s.Must(online[i].Err())
		if err := difference(offline, online[i]); err != nil {
			t.Errorf("%s: %v", schemas[i].uri, err)
		}
	}
}
