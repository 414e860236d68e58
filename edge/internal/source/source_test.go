package source

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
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
	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const idleTime, diskBudget = time.Minute, 1 << 20

type rig struct {
	*Router
	*nodetest.Cluster
	t       *testing.T
	store   *store.Store
	running sync.WaitGroup
}

func withRouter(t *testing.T, test func(*testing.T, *rig)) { withMemory(t, 64<<20, test) }

func withMemory(t *testing.T, budget int64, test func(*testing.T, *rig)) {
	nodetest.InBubble(t, func(t *testing.T) {
		options, cluster, registry := nodetest.StoreOptions(t), nodetest.NewCluster(), prometheus.NewRegistry()
		options.Budget, options.Memory = diskBudget, memory.NewBudget(budget)
		s := nodetest.Open(t, options)
		views := catalog.New(catalog.Options{
			Store: s, Memory: options.Memory, Uplink: cluster.Uplink, Grants: nodetest.AllGrants{}, Registry: registry,
			IdleTime: idleTime, ResyncPeriod: 24 * time.Hour, RefreshBudget: 4 << 20, MaxViews: 100, MaxViewsPerCaller: 100,
		})
		r := &rig{Cluster: cluster, t: t, store: s, Router: &Router{
			Local: NewLocal(views, s, options.Memory, registry), Upstream: NewUpstream(cluster.Uplink, views, func(string, bool) string { return "" }), Views: views, Uplink: cluster.Uplink,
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
	read := readOf(scope)
	read.Version, read.Initial = from, from == 0
	return r.watchAs(read)
}

func (r *rig) watchAs(read *Read) *client {
	r.t.Helper()
	c := &client{}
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

func TestReadThatFailsAsAStartingNodeFindsNoLinkIsTriedAgain(t *testing.T) {
	nodetest.InBubble(t, func(t *testing.T) {
		r, tries := &Router{Uplink: uplink.New(func(uplink.Outbound) {})}, 0
		_, _ = r.againIfCut(func() (*Answer, error) { // each try fails
			tries++
			r.Uplink.Handle(uplink.Inbound{State: &uplink.State{}})
			return nil, uplink.ErrOffline
		})
		if tries != 2 {
			t.Errorf("it was tried %d times", tries)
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
	withRouter(t, func(_ *testing.T, r *rig) {
		r.Put("a/x", 10)
		c := r.watch("a", 0)
		r.Put("a/large", diskBudget)
		r.Put("a/x", 10)
		r.expect(c, "ADDED a/x@11, ADDED a/large@12, MODIFIED a/x@13, ")
	})
}

func TestClientResumesAfterAWholeCatchUpAndExpiresAfterAPart(t *testing.T) {
	withRouter(t, func(_ *testing.T, r *rig) {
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

// cacheOf applies what a client has got, and fails for an event that does not fit or goes back.
func cacheOf(t *testing.T, c *client) map[string]uint64 {
	cache, reached := map[string]uint64{}, uint64(0)
	for event := range strings.SplitSeq(strings.TrimSuffix(c.String(), ", "), ", ") {
		var kind, key string
		var version uint64
		_, err := fmt.Sscan(strings.Replace(event, "@", " ", 1), &kind, &key, &version)
		// A first state is in the order of its keys.
		if event != "" && (err != nil || (kind == "ADDED") != (cache[key] == 0) || kind != "ADDED" && version < reached) {
			t.Fatalf("%q does not fit in %s", event, c)
		}
		cache[key], reached = version, max(reached, version)
		if kind == "DELETED" || event == "" {
			delete(cache, key)
		}
	}
	return cache
}

func TestWatchesStayUnbrokenThroughOutagesAndViewsThatSleep(t *testing.T) {
	keys, scopes := []string{"a/x", "a/y", "b/x"}, []string{"", "a", "b"}
	for seed := range uint64(30) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			withRouter(t, func(t *testing.T, r *rig) {
				random, pods, clients := rand.New(rand.NewPCG(seed, 0)), map[string]uint64{}, map[*client]string{}
				for range 50 {
					key, scope, action := keys[random.IntN(3)], scopes[random.IntN(3)], random.IntN(10)
					t.Logf("action %d, key %q, scope %q", action, key, scope)
					switch online := r.Router.Uplink.Online(); {
					case action <= 1 && !online:
						r.Connect()
					case action == 0:
						r.Cut()
					case action == 2:
						time.Sleep(idleTime + time.Second)
					case action == 3 && online:
						r.list(readOf(scope))
					case action == 4 && online && scope != "":
						clients[r.watch(scope, 0)] = scope
					case action <= 6 && pods[key] != 0:
						r.Delete(key)
						delete(pods, key)
					default:
						pods[key] = r.Put(key, []int{10, 20 << 10}[random.IntN(2)])
					}
					synctest.Wait()
				}
				r.Connect()
				time.Sleep(30 * time.Second)
				synctest.Wait()
				for c, scope := range clients {
					want := maps.Clone(pods)
					maps.DeleteFunc(want, func(key string, _ uint64) bool { return !strings.HasPrefix(key, scope) })
					if !maps.Equal(cacheOf(t, c), want) {
						t.Errorf("%q has %v, and its watch got %s", scope, want, c)
					}
				}
			})
		})
	}
}
