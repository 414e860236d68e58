package e2e

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	whoAmI   = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
	canI     = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
	whatCanI = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
)

// reviewed is an answer as JSON, whatever its format.
func reviewed(answer api.Answer) api.Answer {
	return api.Answer{Code: answer.Code, Header: answer.Header, Body: []byte(canonical(answer))}
}

func inProtobuf(s *site.Site, text string) string {
	object, _, err := scheme.Codecs.UniversalDeserializer().Decode([]byte(text), nil, nil)
	s.Must(err)
	format, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), asProtobuf)
	var encoded bytes.Buffer
	s.Must(format.Serializer.Encode(object, &encoded))
	return encoded.String()
}

func TestCallersLearnTheirIdentityAndRightsOffline(t *testing.T) {
	s, _, edge := newRelay(t)
	reader, _ := s.Reader("reader", "configmaps")
	s.Allow(reader.User, false, site.Rule("", "secrets", "get", "one"), site.Rule("", "configmaps", "create"))
	s.Secret("one")
	s.Create("/api/v1/nodes", `{"metadata":{"name":%q}}`, edge.Name)
	pod, unseen := s.PodToken(reader.Name, "p", edge.Name), s.NextPodToken(reader.Name, "p")
	s.Get(edge.API.As(pod), s.Path("configmaps"))
	s.AwaitCode(edge.API.As(pod), s.Path("secrets/one"), http.StatusOK)
	s.Get(edge.API.As(reader.Token), "/version")
	ownNode := s.Do(edge.Plain, http.MethodPost, whoAmI, "{}")
	if online := s.Do(edge.API, http.MethodPost, whoAmI, "{}"); online.Header.Get("Audit-Id") == "" || online.Header.Get("Warning") != "" {
		t.Errorf("online, the apiserver has not answered: %v", online.Header)
	}

	// The node does not know of the outage until the question is on its way.
	edge.Link.Set(faultlink.Conditions{Silent: true})
	if during := s.Do(edge.API.As(pod), http.MethodPost, whoAmI, "{}"); during.Get("status.userInfo.username").Str != reader.User {
		t.Errorf("when the link died, the answer was %s", during)
	}
	s.Cut(edge)
	s.Crash(edge.Process)

	t.Run("identity", func(t *testing.T) {
		s := s.For(t)
		expectUser := func(c api.Client, want api.Answer) {
			t.Helper()
			got := reviewed(s.Do(c, http.MethodPost, whoAmI, "{}"))
			if got.Code != want.Code || got.Get("status").Raw != reviewed(want).Get("status").Raw || !ageWarning.MatchString(strings.Join(got.Header.Values("Warning"), "")) {
				t.Errorf("got %s with %q\nwant %s", got, got.Header.Values("Warning"), want)
			}
		}
		for _, token := range []string{pod, unseen, reader.Token, s.Cluster.Token} {
			expectUser(edge.API.As(token), s.Do(s.Cluster.As(token), http.MethodPost, whoAmI, "{}"))
		}
		expectUser(edge.Plain, ownNode)
		for _, token := range []string{"", "wrong"} {
			s.ExpectStatus(edge.API.As(token).Do(t.Context(), http.MethodPost, whoAmI, "{}"), http.StatusUnauthorized)
		}
		s.ExpectStatus(edge.API.With("Impersonate-User", "other").Do(t.Context(), http.MethodPost, whoAmI, "{}"), http.StatusServiceUnavailable)
	})

	t.Run("rights", func(t *testing.T) {
		s, c := s.For(t), edge.API.As(unseen)
		ask := func(verb, resource, name string) api.Answer {
			return s.Do(c, http.MethodPost, canI, fmt.Sprintf(`{"spec":{"resourceAttributes":{"namespace":%q,"verb":%q,"resource":%q,"name":%q}}}`, s.Namespace, verb, resource, name))
		}
		for _, read := range []struct {
			verb, resource, name string
			allowed              bool
		}{{"list", "configmaps", "", true}, {"get", "secrets", "one", true}, {"get", "secrets", "two", false}, {"list", "secrets", "", false}, {"list", "pods", "", false}} {
			said, done := ask(read.verb, read.resource, read.name), c.Get(t.Context(), s.Path(read.resource+"/"+read.name))
			if said.Get("status.allowed").Bool() != read.allowed || done.OK() != read.allowed {
				t.Errorf("%v: the review says %s, and the read gets %s", read, said, done)
			}
		}
		if write := ask("create", "configmaps", ""); write.Get("status.allowed").Bool() || !strings.Contains(write.Get("status.reason").Str, "no writes") {
			t.Errorf("of a write it says %s", write)
		}
		for path, allowed := range map[string]bool{"/version": true, "/apis/apps/v1": true, "/openid/v1/jwks": true, "/metrics": false} {
			said := s.Do(c, http.MethodPost, canI, fmt.Sprintf(`{"spec":{"nonResourceAttributes":{"verb":"get","path":%q}}}`, path))
			if said.Get("status.allowed").Bool() != allowed || c.Get(t.Context(), path).OK() != allowed {
				t.Errorf("of %s it says %s", path, said)
			}
		}
		rules := s.Do(c, http.MethodPost, whatCanI, fmt.Sprintf(`{"spec":{"namespace":%q}}`, s.Namespace))
		const want = `[{"verbs":["get","list","watch"],"apiGroups":[""],"resources":["configmaps"]},{"verbs":["get"],"apiGroups":[""],"resources":["secrets"],"resourceNames":["one"]}]`
		if !rules.Get("status.incomplete").Bool() || rules.Get(`status.resourceRules.#(apiGroups.0=="")#`).Raw != want {
			t.Errorf("the rules are %s", rules.Body)
		}
	})

	t.Run("formats and mistakes", func(t *testing.T) { compareReviews(s.For(t), edge.API.As(pod), s.Cluster.As(pod)) })
}

func compareReviews(s *site.Site, node, cluster api.Client) {
	const typed = `"kind":"SelfSubjectAccessReview","apiVersion":"authorization.k8s.io/v1",`
	attributes := func(more string) string {
		return fmt.Sprintf(`"spec":{"resourceAttributes":{"namespace":%q,"verb":"list","resource":"configmaps"%s}}`, s.Namespace, more)
	}
	// Later releases name other fields in some of their errors.
	reworded := s.Get(cluster, "/version").Get("minor").Str != "34"
	valid := "{" + typed + attributes("") + "}"
	for _, c := range []struct {
		uri, body, contentType, accept string
		// ownWords marks a message that names the apiserver's insides.
		ownWords bool
	}{
		{uri: canI, body: valid}, {uri: canI + "/", body: valid}, {uri: canI + "?dryRun=All", body: valid},
		{uri: canI, body: valid, contentType: asYAML, accept: asYAML},
		{uri: canI, body: inProtobuf(s, valid), contentType: asProtobuf, accept: asProtobuf},
		{uri: whoAmI, body: inProtobuf(s, `{"kind":"SelfSubjectReview","apiVersion":"authentication.k8s.io/v1"}`), contentType: asProtobuf, accept: asProtobuf},
		{uri: whatCanI, body: "spec:\n  namespace: x\n", contentType: asYAML, accept: asProtobuf},
		{uri: canI, body: "{" + attributes(`,"labelSelector":{"rawSelector":"a=b"},"fieldSelector":{"rawSelector":"!"}`) + "}"},
		{uri: canI, body: "{" + attributes(`,"odd":1`) + "}"},
		{uri: canI + "?fieldValidation=Ignore", body: "{" + attributes(`,"odd":1`) + "}"},
		{uri: canI + "?fieldValidation=Strict", body: "{" + attributes(`,"odd":1`) + "}"},
		{uri: canI + "?dryRun=Some", body: valid},
		{uri: canI, body: "{}"}, {uri: canI, body: "{}", accept: asProtobuf}, {uri: whatCanI, body: "{}"},
		{uri: canI, body: `{"spec":{"resourceAttributes":{},"nonResourceAttributes":{}}}`, ownWords: true},
		{uri: canI, body: `{"metadata":{"name":"n"},` + attributes("") + "}", ownWords: true},
		{uri: canI, body: `{"metadata":{"namespace":"n","creationTimestamp":null},` + attributes("") + "}"},
		{uri: canI, body: "{" + attributes(`,"labelSelector":{},"fieldSelector":{"rawSelector":"a=b","requirements":[{"key":"","operator":"In"}]}`) + "}"},
		{uri: canI, body: `{"spec":5}`}, {uri: canI, body: "{", ownWords: true}, {uri: whoAmI, ownWords: true},
		{uri: canI, body: "text", contentType: asProtobuf, ownWords: true},
		{uri: canI, body: `{"kind":"Pod","apiVersion":"v1"}`, ownWords: true},
		{uri: canI, body: valid, contentType: "text/plain"}, {uri: canI, body: valid, accept: "text/html", ownWords: true},
	} {
		post := func(to api.Client) api.Answer {
			if c.contentType != "" {
				to = to.With("Content-Type", c.contentType)
			}
			return reviewed(to.With("Accept", c.accept).Do(s.T.Context(), http.MethodPost, c.uri, c.body))
		}
		got, want := post(node), post(cluster)
		same := got.Code == want.Code && got.Header.Get("Content-Type") == want.Header.Get("Content-Type")
		for _, path := range []string{"kind", "apiVersion", "spec", "status.allowed", "status.userInfo", "reason", "details.causes.#.reason"} {
			same = same && got.Get(path).Raw == want.Get(path).Raw
		}
		same = same && (c.ownWords || reworded || got.Get("message").Str == want.Get("message").Str && got.Get("details").Raw == want.Get("details").Raw)
		if !same || !strings.Contains(strings.Join(got.Header.Values("Warning"), ""), want.Header.Get("Warning")) {
			s.T.Errorf("%+v:\n got %s %q\nwant %s %q", c, got, got.Header.Values("Warning"), want, want.Header.Values("Warning"))
		}
	}
	s.ExpectStatus(node.Do(s.T.Context(), http.MethodPost, canI, valid+strings.Repeat(" ", 64<<10)), http.StatusRequestEntityTooLarge)
}
