// Package site sets up a cloud and its edges for one test, and checks at the end
// that neither has raced or crashed.
package site

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
)

// Patience is how long a test waits for a condition. It is generous: no test measures speed.
const Patience = time.Minute

// QuickElection are a cloud's flags that spare a test most of the wait for a dead leader.
var QuickElection = []string{"--leader-elect-lease-duration=4s", "--leader-elect-renew-deadline=2s", "--leader-elect-retry-period=300ms"}

// Site is one test's part of a cluster.
type Site struct {
	T        testing.TB
	Dir      string
	Plane    *controlplane.Plane
	Binaries relay.Binaries
	// Cluster is the apiserver, as an administrator.
	Cluster api.Client
	// Namespace is the test's own, and makes its cluster-wide names unique too.
	Namespace string

	release *Release
}

// New makes the test's namespace. With no plane, the test gets one of its own.
func New(t testing.TB, plane *controlplane.Plane, binaries relay.Binaries, apiserverFlags ...string) *Site {
	t.Helper()
	s := &Site{T: t, Dir: t.TempDir(), Plane: plane, Binaries: binaries, Namespace: "t" + strings.ToLower(rand.Text()[:8])}
	if plane == nil {
		var err error
		s.Plane, err = controlplane.Start(t.Context(), s.Dir, t.Logf, apiserverFlags...)
		s.Must(err)
		t.Cleanup(s.Plane.Stop)
	}
	s.Cluster = s.Plane.Admin
	s.Create("/api/v1/namespaces", `{"metadata":{"name":%q}}`, s.Namespace)
	return s
}

// Must ends the test on an error.
func (s *Site) Must(err error) {
	s.T.Helper()
	if err != nil {
		s.T.Fatal(err)
	}
}

// Eventually waits until check returns nil.
func (s *Site) Eventually(what string, check func() error) {
	s.T.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			s.T.Fatalf("waited in vain for %s: %v", what, err)
		}
		time.Sleep(pause)
	}
}

// Until waits until met says yes.
func (s *Site) Until(what string, met func() bool) {
	s.T.Helper()
	s.Eventually(what, func() error { return Expect(met(), "it has not happened") })
}

// Expect is an error unless the condition holds.
func Expect(holds bool, format string, args ...any) error {
	if holds {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// Watchover kills a process at the end of the test, and fails the test if it raced or crashed.
func (s *Site) Watchover(p *process.Process) {
	s.T.Cleanup(func() {
		p.Kill()
		output := p.Output()
		for _, sign := range []string{"WARNING: DATA RACE", "panic", "fatal error:"} {
			if at := strings.Index(output, sign); at >= 0 {
				s.T.Errorf("%s: %.6000s", p.Log, output[at:])
			}
		}
		if _, isTest := s.T.(*testing.T); isTest && s.T.Failed() {
			s.T.Logf("%s ends:\n%s", p.Log, p.Tail(25))
		}
	})
}

// NewCloud returns a cloud with a CA of the test's own, not yet started.
func (s *Site) NewCloud(kubeconfig string, flags ...string) *relay.Cloud {
	var preset []string
	if kubeconfig == "" {
		kubeconfig, preset = s.defaultCloud()
	}
	cloud := s.Binaries.NewCloud(s.Dir, kubeconfig, slices.Concat(preset, []string{"--system-namespace=" + s.SystemNamespace()}, flags)...)
	s.Watchover(cloud.Process)
	return cloud
}

// SystemNamespace is where the test's clouds keep their state.
func (s *Site) SystemNamespace() string { return s.Namespace + "-system" }

// Cloud starts a cloud that may do anything.
func (s *Site) Cloud(flags ...string) *relay.Cloud { return s.CloudAs("", flags...) }

// CloudAs starts a cloud with another kubeconfig.
func (s *Site) CloudAs(kubeconfig string, flags ...string) *relay.Cloud {
	s.T.Helper()
	cloud := s.NewCloud(kubeconfig, flags...)
	s.Start(cloud.Process)
	return cloud
}

// ClusterBehindLink returns an administrator's client that reaches the apiserver over a link of its own.
func (s *Site) ClusterBehindLink() (api.Client, *faultlink.Link) {
	s.T.Helper()
	link, err := faultlink.Start(strings.TrimPrefix(s.Cluster.URL, "https://"))
	s.Must(err)
	s.T.Cleanup(link.Close)
	return api.New("https://"+link.Address, s.Cluster.Token), link
}

// NewEdge returns an edge that has not been started. Its API calls as an administrator.
func (s *Site) NewEdge(cloud *relay.Cloud, name string, flags ...string) *relay.Edge {
	s.T.Helper()
	edge, err := s.Binaries.NewEdge(s.T.Context(), s.Dir, cloud, s.NodeName(name), flags...)
	s.Must(err)
	edge.API = edge.API.As(s.Cluster.Token)
	s.T.Cleanup(edge.Link.Close)
	s.Watchover(edge.Process)
	return edge
}

// NodeName makes a node's name unique in the cluster.
func (s *Site) NodeName(name string) string { return name + "." + s.Namespace }

// Edge starts an edge and waits for its link.
func (s *Site) Edge(cloud *relay.Cloud, name string, flags ...string) *relay.Edge {
	s.T.Helper()
	edge := s.NewEdge(cloud, name, flags...)
	s.Start(edge.Process)
	s.AwaitOnline(edge)
	return edge
}

// Start starts a process and waits until it is ready.
func (s *Site) Start(p *process.Process) {
	s.T.Helper()
	s.Must(p.Start(s.T.Context()))
}

// Crash is kill -9 and a new start.
func (s *Site) Crash(p *process.Process) {
	s.T.Helper()
	p.Kill()
	s.Start(p)
}

// AwaitOnline waits for an edge's link.
func (s *Site) AwaitOnline(edge *relay.Edge) {
	s.T.Helper()
	s.Until("the link to be up", func() bool { return edge.Online(s.T.Context()) })
}

// Cut cuts an edge's link and waits until it knows.
func (s *Site) Cut(edge *relay.Edge) {
	s.T.Helper()
	edge.Link.Cut()
	s.Until("the link to be down", func() bool { return !edge.Online(s.T.Context()) })
}

// Mend mends an edge's link and waits until it is used.
func (s *Site) Mend(edge *relay.Edge) {
	s.T.Helper()
	edge.Link.Mend()
	s.AwaitOnline(edge)
}

// Path is that of a core resource in the test's namespace.
func (s *Site) Path(resource string) string {
	return "/api/v1/namespaces/" + s.Namespace + "/" + resource
}

// Do makes a request that must succeed.
func (s *Site) Do(c api.Client, method, uri, body string) api.Answer {
	s.T.Helper()
	answer := c.Do(s.T.Context(), method, uri, body)
	if !answer.OK() {
		s.T.Fatalf("%s %s%s: %s", method, c.URL, uri, answer)
	}
	return answer
}

// Get makes a GET that must succeed.
func (s *Site) Get(c api.Client, uri string) api.Answer {
	s.T.Helper()
	return s.Do(c, http.MethodGet, uri, "")
}

// Create creates an object in the cluster.
func (s *Site) Create(collection, format string, args ...any) api.Answer {
	s.T.Helper()
	return s.Do(s.Cluster, http.MethodPost, collection, fmt.Sprintf(format, args...))
}

// Patch merges into an object in the cluster.
func (s *Site) Patch(object, format string, args ...any) api.Answer {
	s.T.Helper()
	return s.Do(s.Cluster, http.MethodPatch, object, fmt.Sprintf(format, args...))
}

// Delete deletes in the cluster, at once.
func (s *Site) Delete(uri string) api.Answer {
	s.T.Helper()
	return s.Do(s.Cluster, http.MethodDelete, api.Query(uri, "gracePeriodSeconds=0"), "")
}

// Watch starts a watch that lasts until the test ends.
func (s *Site) Watch(c api.Client, uri string) *api.Watch {
	s.T.Helper()
	w, err := c.Watch(s.T.Context(), uri)
	s.Must(err)
	return w
}

// Metric reads a metric.
func (s *Site) Metric(admin api.Client, name string, parts ...string) float64 {
	return admin.Metric(s.T.Context(), name, parts...)
}

// AwaitMetric waits for a metric to have a value.
func (s *Site) AwaitMetric(admin api.Client, want float64, name string, parts ...string) {
	s.T.Helper()
	s.Eventually(fmt.Sprint(name, parts), func() error {
		got := s.Metric(admin, name, parts...)
		return Expect(got == want, "it is %v, not %v", got, want)
	})
}

// For returns the same site for a subtest, whose failures and cleanups are then its own.
func (s *Site) For(t testing.TB) *Site {
	sub := *s
	sub.T = t
	return &sub
}
