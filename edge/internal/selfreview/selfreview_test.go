package selfreview

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/edge/internal/offline"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

func ask(t *testing.T, kind Kind, body string) (status gjson.Result, warnings []string) {
	t.Helper()
	right := func(scope protocol.Scope, verbs ...string) offline.Right {
		scope.Version = "v1"
		parsed, err := selector.Parse(scope)
		if err != nil {
			t.Fatal(err)
		}
		return offline.Right{Scope: parsed, Verbs: verbs}
	}
	maps := right(protocol.Scope{Resource: "configmaps", Namespace: "n"}, "list")
	r := Reviewer{
		Outage: errors.New("no link"), Paths: []string{"/version", "/apis/*"},
		ClusterScoped: func(resource schema.GroupResource) bool { return resource.Resource == "nodes" },
		Caller: &offline.Caller{IssuerPaths: []string{protocol.KeysPath}, Rights: []offline.Right{
			maps, maps,
			right(protocol.Scope{Resource: "pods", Fields: "spec.nodeName=here"}, "list", "watch"),
			right(protocol.Scope{Resource: "secrets", Namespace: "n", Labels: "a=b"}, "list"),
			right(protocol.Scope{Resource: "nodes", Fields: "metadata.name=here"}, "get"),
			right(protocol.Scope{Group: "apps", Resource: "deployments", Namespace: "other"}, "watch"),
		}},
	}
	answer, err := r.Answer(Request{Kind: kind, Body: []byte(body)})
	if err != nil {
		t.Fatal(err)
	}
	return gjson.GetBytes(answer.JSON, "status"), answer.Warnings
}

func TestAccessIsWhatTheOfflineRulesAllow(t *testing.T) {
	const maps, pods, secrets = `"resource":"configmaps","namespace":"n",`, `"resource":"pods",`, `"resource":"secrets","namespace":"n",`
	for attributes, want := range map[string]string{
		maps + `"verb":"watch"`:                      byRules,
		maps + `"verb":"get"`:                        byRules,
		maps + `"verb":"get","name":"a,b=c"`:         byRules,
		maps + `"verb":"list","version":"*"`:         byRules,
		maps + `"verb":"list","version":"v2"`:        noRight,
		maps + `"verb":"list","group":"apps"`:        noRight,
		maps + `"verb":"get","subresource":"status"`: notServed,
		maps + `"verb":"delete"`:                     onlyReads,
		maps + `"verb":"*"`:                          onlyReads,

		`"resource":"configmaps","verb":"list"`:                   noRight,
		`"resource":"configmaps","verb":"list","namespace":"../"`: noRight,
		`"resource":"*","verb":"list","namespace":"n"`:            noRight,

		pods + `"verb":"list"`:                                                      noRight,
		pods + `"verb":"get","namespace":"n","name":"p"`:                            someOfThem,
		pods + `"verb":"list","fieldSelector":{"rawSelector":"spec.nodeName=here"}`: byRules,
		pods + `"verb":"list","fieldSelector":{"requirements":[{"key":"spec.nodeName","operator":"In","values":["here"]}]}`:  byRules,
		pods + `"verb":"list","fieldSelector":{"requirements":[{"key":"spec.nodeName","operator":"Odd","values":["here"]}]}`: noRight,
		secrets + `"verb":"list","labelSelector":{"requirements":[{"key":"a","operator":"In","values":["b"]}]}`:              byRules,
		secrets + `"verb":"get","name":"s","labelSelector":{"rawSelector":"a=b"}`:                                            someOfThem,
		secrets + `"verb":"list","labelSelector":{"rawSelector":"a=b=c"}`:                                                    noRight,

		`"resource":"nodes","verb":"get","name":"here","namespace":"default"`:                 byRules,
		`"resource":"nodes","verb":"get"`:                                                     noRight,
		`"group":"authorization.k8s.io","resource":"selfsubjectrulesreviews","verb":"create"`: byRules,
	} {
		got, _ := ask(t, access, `{"spec":{"resourceAttributes":{`+attributes+`}}}`)
		if got.Get("allowed").Bool() != (want == byRules) || !strings.HasSuffix(got.Get("reason").Str, want) {
			t.Errorf("%s: got %s, want %q", attributes, got, want)
		}
	}
	for attributes, want := range map[string]bool{
		`"verb":"get","path":"/apis/apps"`: true, `"verb":"get","path":"/openid/v1/jwks"`: true,
		`"verb":"post","path":"/version"`: false, `"verb":"get","path":"/versions"`: false, `"verb":"get","path":"*"`: false,
	} {
		if got, _ := ask(t, access, `{"spec":{"nonResourceAttributes":{`+attributes+`}}}`); got.Get("allowed").Bool() != want {
			t.Errorf("%s: got %s", attributes, got)
		}
	}
}

func TestRulesClaimNothingThatASelectorOrANamespaceConfines(t *testing.T) {
	got, _ := ask(t, rules, `{"spec":{"namespace":"n"}}`)
	const want = `[["configmaps"],["nodes"],["selfsubjectaccessreviews"],["selfsubjectreviews"],["selfsubjectrulesreviews"]]`
	var resources []string
	for _, resource := range got.Get("resourceRules.#.resources").Array() {
		resources = append(resources, resource.Raw)
	}
	slices.Sort(resources)
	if "["+strings.Join(resources, ",")+"]" != want || got.Get(`resourceRules.#(resources.0=="nodes").resourceNames`).Raw != `["here"]` {
		t.Errorf("got %s", got)
	}
}

func TestIdentityThatIsKnownInPartSaysSo(t *testing.T) {
	if _, warnings := ask(t, identity, "{}"); len(warnings) != 1 {
		t.Errorf("the warnings are %q", warnings)
	}
}
