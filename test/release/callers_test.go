//go:build release

package release

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

// The ConfigMaps are noise, so that a second download of them would show in the link's bytes.
const configMaps, configMapSize = 100, 4000

// read is a request, and the status that it must get. A success must have the cluster's content.
type read struct {
	who    string
	client api.Client
	uri    string
	code   int
}

// callers are one of each kind that a node remembers, each with a right and data that no other's would stand in for.
type callers struct {
	s   *site.Site
	crd site.CRD
	// account lists ConfigMaps and ResourceQuotas, pod ServiceAccounts, and static the custom resource. watcher only watches LimitRanges.
	account, pod, static, watcher api.Client
	// watcherBinding is the path of what gives watcher its right.
	watcherBinding string
	reads          []read
}

// newCallers makes the callers, their rights and their objects in the cluster. The node hears of none yet.
func newCallers(s *site.Site, edge *relay.Edge) *callers {
	c := &callers{s: s, crd: s.CRD("mice"), static: edge.API.As(staticToken)}
	c.createObjects(edge.Name)
	allowed := func(name string, rule string) api.Client {
		account := s.Account(name)
		s.Allow(account.User, false, rule)
		return edge.API.As(account.Token)
	}
	c.account = allowed("account", site.Rule("", "configmaps,resourcequotas", site.ReadAll))
	allowed("pod", site.Rule("", "serviceaccounts", site.ReadAll))
	c.pod = edge.API.As(s.NextPodToken("pod", "mine"))
	s.Allow(staticUser, false, site.Rule(c.crd.Group, c.crd.Resource, site.ReadAll))
	byName := allowed("by-name", site.Rule("", "secrets", "get", "named"))
	byNamespace := allowed("by-namespace", site.Rule("", "secrets", "get"))
	watcher := s.Account("watcher")
	c.watcher = edge.API.As(watcher.Token)
	c.watcherBinding = s.Allow(watcher.User, false, site.Rule("", "limitranges", "watch"))
	stranger := edge.API.As(s.Account("stranger").Token)

	c.reads = []read{
		{"a service account", c.account, s.Path("configmaps"), http.StatusOK},
		{"a service account", c.account, s.Path("configmaps/c7"), http.StatusOK},
		{"a service account", c.account, s.Path("configmaps/absent"), http.StatusNotFound},
		{"a service account", c.account, s.Path("secrets/named"), http.StatusForbidden},
		{"a pod", c.pod, s.Path("serviceaccounts"), http.StatusOK},
		{"a pod", c.pod, s.Path("configmaps"), http.StatusForbidden},
		{"a static token", c.static, c.crd.Path, http.StatusOK},
		{"a static token", c.static, c.crd.Path + "?fieldSelector=spec.color%3Dgrey", http.StatusOK},
		{"a static token", c.static, s.Path("configmaps"), http.StatusForbidden},
		{"a getter of one name", byName, s.Path("secrets/named"), http.StatusOK},
		{"a getter of one name", byName, s.Path("secrets/other"), http.StatusForbidden},
		{"a getter in a namespace", byNamespace, s.Path("secrets/other"), http.StatusOK},
		{"a getter in a namespace", byNamespace, s.Path("secrets?fieldSelector=metadata.name%3Dother"), http.StatusForbidden},
		{"a watcher", c.watcher, s.Path("limitranges"), http.StatusForbidden},
		{"the node", edge.Plain, "/api/v1/pods?fieldSelector=spec.nodeName%3D" + edge.Name, http.StatusOK},
		{"the node", edge.Plain, s.Path("secrets/mounted"), http.StatusOK},
		{"the node", edge.Plain, s.Path("secrets/other"), http.StatusForbidden},
		{"an account without rights", stranger, s.Path("configmaps"), http.StatusForbidden},
		{"a wrong token", edge.API.As("wrong"), s.Path("configmaps"), http.StatusUnauthorized},
	}
	for _, document := range []string{"/version", "/api/v1", "/apis/apps/v1", "/apis/" + c.crd.Group + "/v1", "/openapi/v3/apis/coordination.k8s.io/v1"} {
		c.reads = append(c.reads, read{"discovery", c.account, document, http.StatusOK})
	}
	return c
}

func (c *callers) createObjects(node string) {
	s, random := c.s, rand.New(rand.NewPCG(1, 1))
	s.CreateMany(s.Path("configmaps"), configMaps, func(i int) string {
		return fmt.Sprintf(`{"metadata":{"name":"c%d"},"data":{"value":%q}}`, i, workload.Noise(random, configMapSize))
	})
	for _, name := range []string{"named", "other", "mounted"} {
		s.Create(s.Path("secrets"), `{"metadata":{"name":%q},"stringData":{"key":%[1]q}}`, name)
	}
	s.Create(s.Path("pods"), `{"metadata":{"name":"mine"},"spec":{"nodeName":%q,"serviceAccountName":"pod",
		"containers":[{"name":"c","image":"i"}],"volumes":[{"name":"v","secret":{"secretName":"mounted"}}]}}`, node)
	s.Create(s.Path("limitranges"), `{"metadata":{"name":"watched"}}`)
	s.Create(c.crd.Path, "%s", c.crd.Object("grey", `"color":"grey"`))
	s.Create(c.crd.Path, "%s", c.crd.Object("white", `"color":"white"`))
}

// awaitServed waits until each caller has been served, as a new right takes a moment to count.
func (c *callers) awaitServed() {
	c.s.T.Helper()
	c.s.Eventually("the watcher to be served", c.checkWatcher)
	for _, r := range c.reads {
		c.s.Eventually(r.who+" to be served", func() error { return c.check(r) })
	}
}

// expectServed checks that each caller gets the right answer at the first try.
func (c *callers) expectServed(when string) {
	c.s.T.Helper()
	errs := []error{c.checkWatcher()}
	for _, r := range c.reads {
		errs = append(errs, c.check(r))
	}
	if err := errors.Join(errs...); err != nil {
		c.s.T.Fatalf("%s:\n%v", when, err)
	}
}

func (c *callers) check(r read) error {
	got := r.client.Get(c.s.T.Context(), r.uri)
	if got.Code != r.code {
		return fmt.Errorf("%s, %s: got %s, want %d", r.who, r.uri, got, r.code)
	}
	if !got.OK() {
		return nil
	}
	if err := difference(got, c.s.Get(c.s.Cluster, r.uri)); err != nil {
		return fmt.Errorf("%s, %s: %w", r.who, r.uri, err)
	}
	return nil
}

func (c *callers) checkWatcher() error {
	w, err := c.watcher.Watch(c.s.T.Context(), c.s.Path("limitranges"))
	if err != nil {
		return fmt.Errorf("a watcher: %w", err)
	}
	defer w.Stop()
	c.s.Until("the watcher's first event", func() bool { return w.Ended() || len(w.Changes()) > 0 })
	got := site.Summary(w.Changes())
	return site.Expect(slices.Equal(got, []string{"ADDED watched"}), "a watcher got %q", got)
}

// difference compares two answers byte for byte, except for a list's version, which other objects move on.
func difference(got, want api.Answer) error {
	same := bytes.Equal(bytes.TrimSpace(got.Body), bytes.TrimSpace(want.Body))
	if items := want.Get("items"); items.Exists() {
		same = got.Get("items").Raw == items.Raw && got.Get("kind").Str == want.Get("kind").Str
	}
	return site.Expect(same, "got %s\nwant %s", got, want)
}
