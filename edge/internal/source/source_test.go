package source

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const idleTime, diskBudget = time.Minute, 1 << 20

type rig struct {
	*Router
	*nodetest.Cluster
	t       *testing.T
	running sync.WaitGroup
}

func withRouter(t *testing.T, test func(*testing.T, *rig)) {
	nodetest.InBubble(t, func(t *testing.T) {
		options, cluster, registry := nodetest.StoreOptions(t), nodetest.NewCluster(), prometheus.NewRegistry()
		options.Budget = diskBudget
		s := nodetest.Open(t, options)
		views := catalog.New(catalog.Options{
			Store: s, Memory: options.Memory, Uplink: cluster.Uplink, Grants: nodetest.AllGrants{}, Registry: registry,
			IdleTime: idleTime, ResyncPeriod: 24 * time.Hour, RefreshBudget: 4 << 20, MaxViews: 100, MaxViewsPerCaller: 100,
		})
		r := &rig{Cluster: cluster, t: t, Router: &Router{
			Local: NewLocal(views, s, options.Memory, registry), Upstream: NewUpstream(cluster.Uplink, views), Views: views, Uplink: cluster.Uplink,
		}}
		r.running.Go(func() { _ = views.Run(t.Context()) })
		t.Cleanup(r.running.Wait)
		test(t, r)
	})
}

func readOf(scope string) *Read {
	return &Read{Scope: nodetest.Scope(scope), Request: &Request{Request: protocol.Request{Method: http.MethodGet, Header: http.Header{}}}}
}

func spell(item Item) string {
	json, err := item.JSON()
	if err != nil {
		return err.Error()
	}
	pod, _ := record.Parse(json)
	return fmt.Sprintf("%s@%d", pod.Key, pod.Version)
}

func (r *rig) list(read *Read) (items []string, objects *Objects) {
	r.t.Helper()
	answer, err := r.List(r.t.Context(), read)
	if err != nil || answer.Objects == nil {
		r.t.Fatalf("the node does not answer: %v", err)
	}
	defer answer.Close()
	for item, err := range answer.Objects.All {
		if err != nil {
			r.t.Fatal(err)
		}
		items = append(items, spell(item))
	}
	return items, answer.Objects
}

// client is a Sink that spells what it gets.
type client struct{ strings.Builder }

func (c *client) Flush() error { return nil }

func (c *client) Send(e Event) error {
	what := string(e.Table)
	if e.Item.Size() > 0 {
		what = spell(e.Item)
	}
	fmt.Fprintf(c, "%s %s, ", e.Type, what)
	return nil
}

// watch begins with the present state if from is 0.
func (r *rig) watch(scope string, from uint64) *client {
	r.t.Helper()
	read, c := readOf(scope), &client{}
	read.Version, read.Initial = from, from == 0
	answer, err := r.Watch(r.t.Context(), read)
	if err != nil || answer.Events == nil {
		r.t.Fatalf("the node does not answer: %v", err)
	}
	r.running.Go(func() {
		defer answer.Close()
		fmt.Fprint(c, "the end: ", answer.Events(r.t.Context(), c))
	})
	synctest.Wait()
	return c
}

func (r *rig) expect(c *client, want string) {
	r.t.Helper()
	time.Sleep(10 * time.Second)
	synctest.Wait()
	if c.String() != want {
		r.t.Errorf("got  %s\nwant %s", c, want)
	}
}

func TestPagesAddUpToTheStateOfTheFirstWhateverChangesMeanwhile(t *testing.T) {
	for _, scope := range []string{"", "a"} {
		for limit := range int64(6) {
			withRouter(t, func(t *testing.T, r *rig) {
				keys := []string{"a/p", "a/p-1", "a/pp", "a/q", "a-b/p", "b/p"}
				for _, key := range keys {
					r.Put(key, 10)
				}
				r.list(readOf(""))
				want, whole := r.list(readOf(scope))
				var got []string
				read := readOf(scope)
				read.Limit = limit + 1
				for i := 0; i == 0 || read.Start != ""; i++ {
					items, page := r.list(read)
					got = append(got, items...)
					if page.Version != whole.Version || page.Count != min(int(read.Limit), len(items)) || int(page.Remaining) != len(want)-len(got) {
						t.Fatalf("after %v the page is %+v", got, page)
					}
					read.Version, read.Exact, read.Start = page.Version, true, page.Next
					r.Delete(keys[len(keys)-1-i])
					r.Put("a/new", 10)
					r.Put("a/z", 10)
					synctest.Wait()
				}
				if !slices.Equal(got, want) {
					t.Errorf("pages of %d give %v, want %v", read.Limit, got, want)
				}
			})
		}
	}
}

func TestOfflineALostPageIsExpiredAndAFutureVersionTooLarge(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		r.Put("a/x", 10)
		r.list(readOf("a"))
		r.Cut()
		page, future := readOf("a"), readOf("a")
		page.Version, page.Exact, page.Start, future.Version = 5, true, "x", 50
		if _, err := r.List(t.Context(), page); !apierrors.IsResourceExpired(err) {
			t.Errorf("the page gets %v", err)
		}
		if _, err := r.List(t.Context(), future); !apierrors.IsTimeout(err) {
			t.Errorf("the future gets %v", err)
		}
	})
}

func TestConfinedGetShowsOnlyAnObjectInsideItsScopes(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		r.Put("a/x", 10)
		r.Put("b/x", 10)
		for key, want := range map[string]error{"a/x": nil, "a/missing": ErrNotShown, "b/x": ErrNotShown} {
			read := readOf(key)
			read.Only = []*selector.Selector{nodetest.Scope("a")}
			answer, err := r.Get(t.Context(), read)
			if err == nil {
				answer.Close()
			}
			if !errors.Is(err, want) {
				t.Errorf("%s gets %v", key, err)
			}
		}
	})
}

func TestWatchMovesFromAWiderViewToItsOwnWithoutASeam(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		r.Put("a/x", 10)
		r.list(readOf(""))
		c := r.watch("a", 0)
		r.Put("b/x", 10)
		r.Put("a/y", 10)
		time.Sleep(2 * idleTime)
		r.Put("b/x", 10)
		r.Delete("a/x")
		r.expect(c, "ADDED a/x@11, ADDED a/y@13, DELETED a/x@15, ")
		if r.Sent() != 4 {
			t.Errorf("%d changes were sent, want each once but for the last of the other namespace", r.Sent())
		}
	})
}

func TestWatchFromBeforeTheViewIsFilledFromTheApiserverAndExpiresOffline(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		from := r.Put("a/x", 10)
		r.Put("a/x", 10)
		r.Delete("a/x")
		r.list(readOf("a"))
		c := r.watch("a", from)
		r.Cut()
		r.Put("a/y", 10)
		if got := r.watch("a", from).String(); !strings.HasPrefix(got, "the end: "+snapshot.ErrExpired.Error()) {
			t.Errorf("offline it gets %s", got)
		}
		r.Connect()
		r.expect(c, "MODIFIED a/x@12, DELETED a/x@13, ADDED a/y@14, ")
	})
}

func TestWatchGoesOnAtTheApiserverWhenItsViewOutgrowsTheBudget(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		r.Put("a/x", 10)
		c := r.watch("a", 0)
		r.Put("a/large", diskBudget)
		r.Put("a/x", 10)
		r.expect(c, "ADDED a/x@11, ADDED a/large@12, MODIFIED a/x@13, ")
	})
}

func TestClientResumesAfterAWholeCatchUpAndExpiresAfterAPart(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		c := r.watch("a", 0)
		r.Cut()
		part, last := r.Put("a/x", 10), r.Put("a/y", 10)
		r.Put("b/x", 10)
		r.Connect()
		r.expect(c, "ADDED a/x@11, ADDED a/y@12, ")
		r.Put("a/z", 10)
		r.expect(r.watch("a", part), "the end: "+snapshot.ErrExpired.Error())
		r.Cut()
		r.expect(r.watch("a", last), "ADDED a/z@14, ")
	})
}
