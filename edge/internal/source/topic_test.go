package source

import (
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/pkg/protocol"
)

func TestTopicsKeepApartWhatOneCallerDoesForOthers(t *testing.T) {
	const space = "/api/v1/namespaces/a/"
	topic := func(r protocol.Request) string { return topicOf(&Request{Request: r}, (&Request{Request: r}).info()) }
	post := func(uri string) string { return topic(protocol.Request{Method: http.MethodPost, URI: uri, Token: "t"}) }
	if post(space+"pods/one/status") != post(space+"pods/other/status") {
		t.Error("the pods of one namespace are kept apart")
	}
	seen := map[string]bool{"": true}
	for _, uri := range []string{
		space + "pods/one/status", "/api/v1/namespaces/b/pods/one/status", space + "events", space + "secrets/one", space + "secrets/other",
		space + "serviceaccounts/one/token", space + "serviceaccounts/other/token",
	} {
		if seen[post(uri)] {
			t.Errorf("%s has the topic %q", uri, post(uri))
		}
		seen[post(uri)] = true
	}
	for _, r := range []protocol.Request{
		{Method: http.MethodPost, URI: space + "secrets", Token: "t"},
		{Method: http.MethodPost, URI: "/apis/authentication.k8s.io/v1/tokenreviews", Token: "t"},
		{Method: http.MethodGet, URI: space + "pods?watch=true", Token: "t"},
		{Method: http.MethodGet, URI: space + "pods/one/log", Token: "t"},
		{Method: http.MethodGet, URI: space + "pods/one/proxy/x", Token: "t"},
		{Method: http.MethodGet, URI: "/version", Token: "t"},
		{Method: http.MethodPost, URI: space + "events"},
		{Method: http.MethodPost, URI: space + "events", Token: "t", Header: http.Header{"Impersonate-User": {"u"}}},
	} {
		if topic(r) != "" {
			t.Errorf("%+v has the topic %q", r, topic(r))
		}
	}
}
