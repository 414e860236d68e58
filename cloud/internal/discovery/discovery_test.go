package discovery

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/internal/issuer"
	"github.com/metarelay/metarelay/pkg/protocol"
)

var errHangs = errors.New("the read waits for its deadline")

// fakeCluster has groups of one version, whose resources are a text.
type fakeCluster struct {
	mu       sync.Mutex
	groups   map[string]string
	stale    map[string]bool
	failures map[string]error
	reads    map[string]int
}

func (c *fakeCluster) answer(path, contentType string) (string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reads[path]++
	if path != "/apis" {
		return c.groups[strings.TrimSuffix(strings.TrimPrefix(path, "/apis/"), "/v1")] + "\n", c.failures[path]
	}
	var listed, aggregated []string
	for name, resources := range c.groups {
		freshness := map[bool]string{true: "Stale", false: "Current"}[c.stale[name]]
		listed = append(listed, fmt.Sprintf(`{"name":%q,"versions":[{"version":"v1"}]}`, name))
		aggregated = append(aggregated, fmt.Sprintf(`{"metadata":{"name":%q},"versions":[{"version":"v1","resources":%q,"freshness":%q}]}`, name, resources, freshness))
	}
	if contentType == plain {
		return `{"groups":[` + strings.Join(listed, ",") + `]}`, c.failures[path]
	}
	return `{"kind":"APIGroupDiscoveryList","items":[` + strings.Join(aggregated, ",") + `]}`, c.failures[path]
}

func (c *fakeCluster) get(ctx context.Context, path, contentType string) (protocol.Document, error) {
	body, err := c.answer(path, contentType)
	if errors.Is(err, errHangs) {
		<-ctx.Done()
	}
	return protocol.Document{Path: path, ContentType: contentType, Body: []byte(body)}, err
}

type rig struct {
	*fakeCluster
	t       *testing.T
	fetcher *fetcher
}

func inBubble(t *testing.T, test func(*rig)) {
	bubble.Test(t, func(t *testing.T) {
		c := &fakeCluster{groups: map[string]string{"a": "mice"}, stale: map[string]bool{}, failures: map[string]error{}, reads: map[string]int{}}
		nobody := newReaders(func(context.Context, issuer.Access) (bool, error) { return false, nil })
		f := assembleFetcher(func(context.Context) error { return nil }, c.get, nobody)
		go f.leaves.run(t.Context()) //nolint:errcheck // it ends with the test
		synctest.Wait()
		test(&rig{c, t, f})
	})
}

func (r *rig) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

// expect polls, and checks the resources of a group.
func (r *rig) expect(group, want string) {
	r.t.Helper()
	documents, err := r.fetcher.fetch(r.t.Context())
	got := ""
	for _, d := range documents {
		if d.Path == "/apis/"+group+"/v1" {
			got = strings.TrimSpace(string(d.Body))
		}
	}
	if err != nil || got != want {
		r.t.Fatalf("%s has %q, %v; want %q", group, got, err, want)
	}
}

func TestPollStaysAwayForAsLongAsTheApiserverAsks(t *testing.T) {
	for _, path := range []string{"/apis", "/apis/a/v1"} {
		inBubble(t, func(r *rig) {
			r.locked(func() { r.failures[path] = apierrors.NewTooManyRequests("busy", 30) })
			for range 30 {
				if _, err := r.fetcher.fetch(r.t.Context()); !apierrors.IsTooManyRequests(err) {
					r.t.Fatalf("got %v", err)
				}
				time.Sleep(time.Second)
			}
			r.locked(func() {
				if r.reads[path] != 1 || r.reads["/version"] != 1 {
					r.t.Errorf("the reads are %v", r.reads)
				}
				clear(r.failures)
			})
			r.expect("a", "mice")
		})
	}
}

func TestServerThatAlwaysSays429DoesNotStopThePollForGood(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.locked(func() { r.groups["b"], r.failures["/apis/b/v1"] = "rats", apierrors.NewTooManyRequests("busy", 1) })
		for range maxStrikes {
			_, _ = r.fetcher.fetch(r.t.Context()) // these fail
			time.Sleep(time.Second)
		}
		r.expect("a", "mice")
	})
}

func TestDeadAggregatedAPIDelaysNoPollAndKeepsItsDocument(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.locked(func() { r.groups["b"] = "rats" })
		r.expect("b", "rats")
		r.locked(func() { r.stale["b"], r.failures["/apis/b/v1"] = true, errHangs })
		for range 2 * maxAge / pollEvery {
			began := time.Now()
			if r.expect("b", "rats"); !time.Now().Equal(began) {
				r.t.Fatal("the poll has waited")
			}
			time.Sleep(pollEvery)
		}
		r.locked(func() { r.groups["b"], r.stale["b"], r.failures["/apis/b/v1"] = "voles", false, nil })
		r.expect("b", "voles")
	})
}

func TestOnlyChangedGroupsAreReadAndOneThatTrailsItsListingIsReadAgain(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.expect("a", "mice")
		r.locked(func() {
			r.groups["b"], r.failures["/apis/b/v1"] = "rats", apierrors.NewNotFound(schema.GroupResource{}, "")
		})
		r.expect("b", "")
		r.locked(func() { clear(r.failures) })
		for range 10 {
			r.expect("b", "rats")
			time.Sleep(pollEvery)
		}
		r.locked(func() {
			if r.reads["/apis/a/v1"] != 1 || r.reads["/apis/b/v1"] != 3 {
				r.t.Errorf("the reads are %v", r.reads)
			}
		})
	})
}

func TestNodesHearOfChangesOfLongFailuresAndOfTheirEnd(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var sums []uint64
		a := announcer{deliver: func(d exchange.Delivery) {
			frame, _ := protocol.Decode(d.Frame, protocol.MaxDownstream) // what does not decode is no notice
			if notice, is := frame.(*protocol.Documents); is {
				sums = append(sums, notice.Sum)
			}
		}}
		failed := &poll{err: errHangs}
		for i, p := range []*poll{{sum: 1}, {sum: 1}, {sum: 2}, failed, {sum: 2}, failed, failed, failed, {sum: 3}, failed, failed, failed} {
			a.note(p, i > 8)
			time.Sleep(pollEvery)
		}
		if want := []uint64{1, 2, 2, 0, 3}; !slices.Equal(sums, want) {
			t.Errorf("nodes heard %v, want %v", sums, want)
		}
	})
}

func TestRightToTheIssuersDocumentsEndsOnlyWithANo(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		granted := issuer.Access{Path: protocol.KeysPath, Class: issuer.ServiceAccounts}
		allowed, failure := true, error(nil)
		r := newReaders(func(_ context.Context, access issuer.Access) (bool, error) {
			return allowed && access == granted, failure
		})
		expect := func(want ...issuer.Access) {
			t.Helper()
			r.askDue(t.Context())
			if got := r.current(t.Context()); !slices.Equal(got, want) {
				t.Errorf("got %v, want %v", got, want)
			}
			time.Sleep(askAllowedEvery)
		}
		expect(granted)
		allowed, failure = false, errHangs
		expect(granted)
		failure = nil
		expect()
	})
}

func TestEveryResourceCountsAsNamespacedUntilDiscoveryHasBeenRead(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.locked(func() { r.failures["/apis"] = apierrors.NewTooManyRequests("busy", 1) })
		c, nodes := newCatalog(nil, r.fetcher, nil), schema.GroupVersionResource{Version: "v1", Resource: "nodes"}
		if c.poll(r.t.Context()); !c.Namespaced(nodes) {
			r.t.Error("--namespaces would not hold")
		}
		r.locked(func() { clear(r.failures) })
		time.Sleep(time.Second)
		if c.poll(r.t.Context()); c.Namespaced(nodes) {
			r.t.Error("nodes still count as namespaced")
		}
	})
}
