package access

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/tidwall/gjson"
	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/cloud/internal/sites"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/messagelayer"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// fixture is a reviewer before an apiserver that changes its mind when the test says
// so. The end-to-end tests have the real one, but cannot choose these orders of events.
type fixture struct {
	*Reviewer
	t       *testing.T
	streams *exchange.Exchange
	last    atomic.Uint64
	results sync.Map
	// allowed are the verbs that anybody has, and podCode the answer to a get of the pod.
	allowed atomic.Pointer[[]string]
	podCode atomic.Int64
}

var services = protocol.Scope{Version: "v1", Resource: "services"}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t}
	f.allowed.Store(&readVerbs)
	f.podCode.Store(http.StatusOK)
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if body, _ := io.ReadAll(r.Body); r.Method == http.MethodPost {
			allowed := slices.Contains(*f.allowed.Load(), gjson.GetBytes(body, "spec.resourceAttributes.verb").Str)
			fmt.Fprintf(w, `{"kind":"SubjectAccessReview","apiVersion":"authorization.k8s.io/v1","status":{"allowed":%v}}`, allowed)
			return
		}
		if strings.Contains(r.URL.Path, "/pods/") {
			w.WriteHeader(int(f.podCode.Load()))
		}
		fmt.Fprint(w, `{"metadata":{"name":"a","uid":"u","resourceVersion":"1"}}`)
	}))
	t.Cleanup(api.Close)
	kube, err := cluster.New(&rest.Config{Host: api.URL, ContentConfig: rest.ContentConfig{ContentType: "application/json"}}, 1e6, 1e6)
	if err != nil {
		t.Fatal(err)
	}
	layer := messagelayer.New(rand.Text())
	hub := messagelayer.NewInbox[exchange.Delivery](layer, "hub")
	center := dynamiccontroller.NewHandlerCenter(kube, reach.Limits{}, sites.New(kube, reach.Limits{}), hub.Send, 0, prometheus.NewRegistry())
	f.Reviewer = NewReviewer(Options{Cluster: kube, Center: center, Key: func() []byte { return []byte("key") }, Registry: prometheus.NewRegistry()})
	scope, _ := selector.Parse(services)
	f.streams = exchange.New(hub.Send, func(s *exchange.Stream, opening protocol.Frame) error {
		result, _ := f.results.LoadAndDelete(s.Stream)
		err := f.Admit(s, opening.(*protocol.Subscribe).Grant, scope) //nolint:forcetypeassert // nothing else is sent
		result.(chan error) <- err                                    //nolint:forcetypeassert // likewise
		return err
	}, func(protocol.Reason) {})
	hub.Serve(func(exchange.Delivery) {}, func(ctx context.Context) error { return serve.All(ctx, center.Run, f.streams.Run) })
	layer.Start(t.Context())
	t.Cleanup(func() { _ = layer.Wait() })
	return f
}

// admit opens a view on a grant, and leaves it open until leave is called.
func (f *fixture) admit(c claims) (leave func(), err error) {
	from, result := exchange.Address{Stream: f.last.Add(1)}, make(chan error, 1)
	f.results.Store(from.Stream, result)
	c.Scope = services
	f.streams.Handle(exchange.Upstream{From: from, Node: "node", Opens: true, Frame: &protocol.Subscribe{Grant: f.sign("node", c)}})
	return func() { f.streams.Handle(exchange.Upstream{From: from, Frame: &protocol.Cancel{}}) }, <-result
}

// expect checks why a view is refused, or with "" that it is not.
func (f *fixture) expect(c claims, reason protocol.Reason) (leave func()) {
	f.t.Helper()
	leave, err := f.admit(c)
	if (err != nil || reason != "") && !reason.Is(err) {
		f.t.Fatalf("got %v, want the refusal %q", err, reason)
	}
	return leave
}

// recheck runs one round to its end.
func (f *fixture) recheck(of class) {
	checks := newLane(atOnce)
	f.rechecker.round(f.t.Context(), of, checks)
	checks.wait()
}

func podClaims(expires time.Time) claims {
	bound := []satoken.Object{{Resource: "serviceaccounts", Name: "a", UID: "u"}, {Resource: "pods", Name: "a", UID: "u"}}
	return claims{Caller: caller{User: user{Name: "app"}, Namespace: "shop", Bound: bound}, Expires: expires.Unix()}
}

func TestNodeCannotKeepADeletedPodsGrantAliveByUsingItWithoutPause(t *testing.T) {
	f, grant := newFixture(t), podClaims(time.Now().Add(time.Hour))
	for range 500 {
		f.expect(grant, "")
	}
	f.podCode.Store(http.StatusNotFound)
	var using sync.WaitGroup
	for range 4 {
		using.Go(func() {
			for range 2000 {
				if _, err := f.admit(grant); err != nil {
					return
				}
			}
		})
	}
	f.bindings.sweep(t.Context())
	using.Wait()
	f.expect(grant, protocol.CallerGone)
}

func TestWithdrawnStandingRightIsNotTakenOnTheGrantsWordAgain(t *testing.T) {
	f, grant := newFixture(t), claims{Caller: caller{User: userOf(NodeUser("node"))}, Standing: readVerbs}
	f.allowed.Store(new([]string))
	// The node has its snapshot and is gone before the check.
	f.expect(grant, "")()
	f.recheck(forBeingANode)
	for range 3 {
		f.expect(grant, protocol.GrantRefused)
	}
}

func TestRightThatHasGrownIsNotRefusedByWhatTheReplicaRemembers(t *testing.T) {
	f, grant := newFixture(t), claims{Caller: caller{User: user{Name: "app"}}}
	f.expect(grant, "")
	f.rights.mu.Lock()
	for _, held := range f.rights.held {
		held.may = permissions{"get": byRBAC}
	}
	f.rights.mu.Unlock()
	f.expect(grant, "")
}

func TestPodsGrantExpiresOnlyWhereTheCloudCannotSeeThePod(t *testing.T) {
	f, old := newFixture(t), podClaims(time.Now().Add(-time.Hour))
	f.expect(old, "")
	f.expect(claims{Caller: caller{User: user{Name: "admin"}}, Expires: old.Expires}, protocol.ForeignGrant)
	f.podCode.Store(http.StatusForbidden)
	f.bindings.sweep(t.Context())
	f.expect(old, protocol.ForeignGrant)
	f.expect(podClaims(time.Now().Add(time.Hour)), "")
}

func TestOnlyWhatTheNodeAuthorizerGivesIsTakenOnAGrantsWord(t *testing.T) {
	for scope, want := range map[protocol.Scope]bool{
		services: true, {Version: "v1", Resource: "pods", Fields: "spec.nodeName=node"}: true, {Version: "v1", Resource: "nodes", Fields: "metadata.name=node"}: true,
		{Version: "v1", Resource: "pods"}: false, {Version: "v1", Resource: "nodes", Fields: "metadata.name=other"}: false,
		{Group: "example.com", Version: "v1", Resource: "services"}: false, {Version: "v1", Resource: "secrets"}: false,
	} {
		if parsed, _ := selector.Parse(scope); standing("node", parsed) != want {
			t.Errorf("%s is standing: %v", parsed, !want)
		}
	}
}
