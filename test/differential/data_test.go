package differential

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"

	"github.com/metarelay/metarelay/test/internal/site"
)

var (
	namespaces = []string{"red", "green", "blue"}
	// One plain name is a namespace's too, and one is the start of another.
	plainNames = []string{"a", "a.b", "red"}
	// The odd names mean something in a URL, a selector or an RBAC rule.
	oddNames = []string{"a", "*", "a:b", "a b", "a,b=c", `ä\?#+`}
	// labelSets are given to objects in turn.
	labelSets = []string{`{"tier":"web"}`, `{"tier":"db"}`, `{}`, `{"tier":"web","canary":"yes"}`}
)

// resource is one that callers read. No round adds to its objects or removes any, so an edge cannot trail the cluster.
type resource struct {
	group, plural string
	namespaced    bool
	// names are those of its objects, in each of the namespaces if it is namespaced.
	names []string
}

func (r resource) root() string {
	if r.group == "" {
		return "/api/v1"
	}
	return "/apis/" + r.group + "/v1"
}

// createData fills the cluster with what the callers will read.
func createData(s *site.Site) []resource {
	crd := s.CRD("mice")
	var resources []resource
	for _, kind := range []struct {
		resource
		members string
	}{
		{resource{"", "namespaces", false, namespaces}, `"spec":{}`},
		{resource{"", "secrets", true, plainNames}, `"stringData":{"key":"value"}`},
		{resource{"", "configmaps", true, plainNames}, `"data":{"key":"value"}`},
		{resource{crd.Group, crd.Resource, true, plainNames}, fmt.Sprintf(`"apiVersion":"%s/v1","kind":"IoTMouse","spec":{}`, crd.Group)},
		// These two take any name, as RBAC objects do, and unlike those are no part of a policy.
		{resource{"policy", "poddisruptionbudgets", true, oddNames}, `"spec":{}`},
		{resource{"certificates.k8s.io", "certificatesigningrequests", false, oddNames}, signingRequestSpec(s)},
	} {
		createObjects(s, kind.resource, kind.members)
		resources = append(resources, kind.resource)
	}
	return resources
}

// createObjects gives each object the JSON members besides its metadata.
func createObjects(s *site.Site, r resource, members string) {
	places := []string{""}
	if r.namespaced {
		places = namespaces
	}
	for i, namespace := range places {
		collection := request{resource: r, verb: list, namespace: namespace}.uri()
		for j, name := range r.names {
			s.Create(collection, `{"metadata":{"name":%q,"labels":%s},%s}`, name, labelSets[(i+j)%len(labelSets)], members)
		}
	}
}

func signingRequestSpec(s *site.Site) string {
	_, key, err := ed25519.GenerateKey(rand.Reader)
	s.Must(err)
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	s.Must(err)
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
	return fmt.Sprintf(`"spec":{"signerName":"example.com/nobody","usages":["client auth"],"request":%q}`, base64.StdEncoding.EncodeToString(text))
}
