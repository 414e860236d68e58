package site

import (
	"fmt"
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/util/keyutil"

	"github.com/metarelay/metarelay/test/internal/api"
)

// ConfigMap creates a ConfigMap in the test's namespace. Labels are JSON members, such as `"a":"b"`.
func (s *Site) ConfigMap(name string, labels ...string) api.Answer {
	s.T.Helper()
	return s.Create(s.Path("configmaps"), `{"metadata":{"name":%q,"labels":{%s}},"data":{"value":"first"}}`, name, strings.Join(labels, ","))
}

// SetValue changes a ConfigMap in the test's namespace.
func (s *Site) SetValue(name, value string) api.Answer {
	s.T.Helper()
	return s.Patch(s.Path("configmaps/"+name), `{"data":{"value":%q}}`, value)
}

// CreateMany creates objects, several at a time.
func (s *Site) CreateMany(collection string, count int, object func(i int) string) {
	s.T.Helper()
	s.DoMany(count, http.MethodPost, func(i int) (string, string) { return collection, object(i) })
}

// DoMany makes requests to the cluster, several at a time. It asks for them in order.
func (s *Site) DoMany(count int, method string, request func(i int) (uri, body string)) {
	s.T.Helper()
	var requests errgroup.Group
	requests.SetLimit(16)
	for i := range count {
		uri, body := request(i)
		requests.Go(func() error { return s.Cluster.Do(s.T.Context(), method, uri, body).Err() })
	}
	s.Must(requests.Wait())
}

// CRD is a custom resource of the test's own. Its kind and its plural cannot be guessed from each other.
type CRD struct {
	Group, Resource string
	// Definition is the path of the CRD, All that of the objects, and Path that of those in the test's namespace.
	Definition, All, Path string
}

// Object returns the JSON of an object, with JSON members for its spec.
func (c CRD) Object(name, spec string) string {
	return fmt.Sprintf(`{"apiVersion":"%s/v1","kind":"IoTMouse","metadata":{"name":%q},"spec":{%s}}`, c.Group, name, spec)
}

// CRD installs a CRD, and waits until it is served.
func (s *Site) CRD(resource string) CRD {
	s.T.Helper()
	const definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	c := CRD{Group: resource + "." + s.Namespace + ".example.com", Resource: resource}
	c.Definition, c.All = definitions+"/"+resource+"."+c.Group, "/apis/"+c.Group+"/v1/"+resource
	c.Path = "/apis/" + c.Group + "/v1/namespaces/" + s.Namespace + "/" + resource
	s.Create(definitions, `{"metadata":{"name":"%[1]s.%[2]s"},"spec":{"group":%[2]q,"scope":"Namespaced",
		"names":{"plural":%[1]q,"singular":"iotmouse","kind":"IoTMouse","listKind":"IoTMouseNest"},
		"versions":[{"name":"v1","served":true,"storage":true,"subresources":{"status":{}},
			"selectableFields":[{"jsonPath":".spec.color"},{"jsonPath":".spec.tame"},{"jsonPath":".spec.legs"}],
			"additionalPrinterColumns":[{"name":"Color","type":"string","jsonPath":".spec.color"},{"name":"Legs","type":"integer","jsonPath":".spec.legs"},
				{"name":"Tame","type":"boolean","jsonPath":".spec.tame","priority":1,"description":"Whether it bites."}],
			"schema":{"openAPIV3Schema":{"type":"object","description":"A mouse on the network.","properties":{
				"status":{"type":"object","x-kubernetes-preserve-unknown-fields":true},
				"spec":{"type":"object","x-kubernetes-preserve-unknown-fields":true,"properties":{
					"color":{"type":"string"},"tame":{"type":"boolean"},"legs":{"type":"integer"}}}}}}}]}}`, resource, c.Group)
	s.Eventually("the CRD to be served", func() error { return s.Cluster.Get(s.T.Context(), c.All).Err() })
	return c
}

// Account is a service account in the test's namespace.
type Account struct{ Name, User, Token string }

// Account makes a service account, and a token for it.
func (s *Site) Account(name string) Account {
	s.T.Helper()
	s.Create(s.Path("serviceaccounts"), `{"metadata":{"name":%q}}`, name)
	return Account{name, "system:serviceaccount:" + s.Namespace + ":" + name, s.Token(name, "")}
}

// Token makes another token for a service account, with JSON members for the request's spec.
func (s *Site) Token(account, spec string) string {
	s.T.Helper()
	return s.Create(s.Path("serviceaccounts/"+account+"/token"), `{"spec":{%s}}`, spec).Get("status.token").Str
}

// Reissue signs a token again with the cluster's key, with an expiry that the apiserver would not give.
func (s *Site) Reissue(token string, expires time.Time) string {
	s.T.Helper()
	key, err := keyutil.PrivateKeyFromFile(filepath.Join(s.Plane.Dir, "sa.key"))
	s.Must(err)
	parsed, err := jose.ParseSignedCompact(token, []jose.SignatureAlgorithm{jose.ES256})
	s.Must(err)
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: jose.JSONWebKey{Key: key, KeyID: parsed.Signatures[0].Header.KeyID}}, nil)
	s.Must(err)
	signed, err := signer.Sign(regexp.MustCompile(`"exp":\d+`).ReplaceAll(parsed.UnsafePayloadWithoutVerification(), fmt.Appendf(nil, `"exp":%d`, expires.Unix())))
	s.Must(err)
	text, err := signed.CompactSerialize()
	s.Must(err)
	return text
}

// Allow gives a user RBAC rules, in the test's namespace or in all, and returns the binding's path.
func (s *Site) Allow(user string, everywhere bool, rules ...string) string {
	s.T.Helper()
	root, kind := "/apis/rbac.authorization.k8s.io/v1/namespaces/"+s.Namespace+"/role", "Role"
	if everywhere {
		root, kind = "/apis/rbac.authorization.k8s.io/v1/clusterrole", "ClusterRole"
	}
	name := s.Create(root+"s", `{"metadata":{"generateName":"%s-"},"rules":[%s]}`, s.Namespace, strings.Join(rules, ",")).Get("metadata.name").Str
	s.Create(root+"bindings", `{"metadata":{"name":%q},"roleRef":{"kind":%q,"name":%[1]q},"subjects":[{"kind":"User","name":%[3]q}]}`, name, kind, user)
	return root + "bindings/" + name
}

// Rule is an RBAC rule. Each argument is a list with commas between.
func Rule(groups, resources, verbs string, names ...string) string {
	list := func(items string) string { return `["` + strings.ReplaceAll(items, ",", `","`) + `"]` }
	rule := fmt.Sprintf(`"apiGroups":%s,"resources":%s,"verbs":%s`, list(groups), list(resources), list(verbs))
	if len(names) > 0 {
		rule += `,"resourceNames":` + list(strings.Join(names, ","))
	}
	return "{" + rule + "}"
}

// Kubeconfig writes a kubeconfig for a client.
func (s *Site) Kubeconfig(name string, c api.Client) string {
	s.T.Helper()
	path := filepath.Join(s.Dir, name+".kubeconfig")
	s.Must(c.WriteKubeconfig(path, ""))
	return path
}
