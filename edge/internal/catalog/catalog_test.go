package catalog

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const idleTime, diskBudget = time.Minute, 1 << 20

type rig struct {
	*Catalog
	*nodetest.Cluster
	t *testing.T
	// path is that of the database.
	path string
}

// budgets are a node's. Those left at 0 are the usual ones.
type budgets struct{ disk, memory, refresh int64 }

func withCatalog(t *testing.T, test func(*testing.T, *rig)) { withBudgets(t, budgets{}, test) }

func withBudgets(t *testing.T, b budgets, test func(*testing.T, *rig)) {
	nodetest.InBubble(t, func(t *testing.T) {
		options, cluster := nodetest.StoreOptions(t), nodetest.NewCluster()
		options.Budget, options.Memory = cmp.Or(b.disk, diskBudget), memory.NewBudget(cmp.Or(b.memory, 64<<20))
		c := New(Options{
			Store: nodetest.Open(t, options), Memory: options.Memory, Uplink: cluster.Uplink, Grants: nodetest.AllGrants{}, Registry: prometheus.NewRegistry(),
			IdleTime: idleTime, ResyncPeriod: 24 * time.Hour, RefreshBudget: cmp.Or(b.refresh, 4<<20), MaxViews: 100, MaxViewsPerCaller: 100, Essential: kubeletOnly{},
		})
		var running sync.WaitGroup
		running.Go(func() { _ = c.Run(t.Context()) })
		t.Cleanup(running.Wait)
		test(t, &rig{c, cluster, t, options.Path})
	})
}

// listAs returns the version of each object.
func (r *rig) listAs(q Query) (map[string]uint64, error) {
	defer synctest.Wait()
	reader, err := r.Open(r.t.Context(), q)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	versions := map[string]uint64{}
	for o, err := range reader.Filter.Select(reader.Snapshot().Objects(reader.Range, nil)) {
		if err != nil {
			return nil, err
		}
		versions[o.Key] = o.Version
	}
	return versions, nil
}

func (r *rig) list(scope string) (map[string]uint64, error) {
	return r.listAs(Query{Scope: nodetest.Scope(scope), Caller: "reader"})
}

func (r *rig) mustList(scope string) map[string]uint64 {
	r.t.Helper()
	versions, err := r.list(scope)
	if err != nil {
		r.t.Fatal(err)
	}
	return versions
}

func (r *rig) write(key string, size int) (uint64, error) {
	version := r.Put(key, size)
	return version, r.Written(r.t.Context(), []protocol.Written{{Scope: nodetest.Scope(key).Scope(), Version: version}}, size)
}

func (r *rig) lifeOf(scope string) life {
	synctest.Wait()
	if v := r.index.find(nodetest.Scope(scope), false); v != nil {
		return v.peek().life
	}
	return removed
}

func (r *rig) evictOne() bool {
	return r.evictor.evict(0, nil, func(_ *view, u use) bool { return unused(u) })
}

func idle() { time.Sleep(idleTime + time.Second) }

func TestGuestCostsTheLinkNothingAndKeepsNoViewAwake(t *testing.T) {
	for scope, want := range map[string]life{"": awake, "a": dormant} {
		withCatalog(t, func(t *testing.T, r *rig) {
			r.Put("a/x", 10)
			r.mustList("")
			reader, err := r.Open(t.Context(), Query{Scope: nodetest.Scope(scope), Watch: true})
			if err != nil {
				t.Fatal(err)
			}
			defer reader.Close()
			idle()
			if r.lifeOf("") != want || r.lifeOf("a") != removed || r.Sent() != 1 {
				t.Errorf("with a watch of %q, the wide view is %d and the narrow one %d, and %d pods were sent", scope, r.lifeOf(""), r.lifeOf("a"), r.Sent())
			}
		})
	}
}

func TestUnreadViewSleepsOnceFollowingCostsMoreThanFetching(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.mustList("a")
		for range 100 {
			r.Put("a/x", 2000)
			synctest.Wait()
		}
		if r.lifeOf("a") != dormant || r.Sent() < 5 || r.Sent() > 20 {
			t.Errorf("the view is %d after %d events", r.lifeOf("a"), r.Sent())
		}
	})
}

func TestViewOutlastsATroubleThatEndsBeforeItsKeeperHearsOfIt(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.mustList("a")
		for range 20 {
			r.Stumble()
			synctest.Wait()
		}
		written := r.Put("a/x", 10)
		synctest.Wait()
		if got := r.mustList("a"); got["a/x"] != written || r.lifeOf("a") != awake {
			t.Errorf("got %v from a view that is %d", got, r.lifeOf("a"))
		}
	})
}

func TestFrugalReaderOpensOnlyASmallView(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.Put("small/x", SmallView/2)
		r.Put("large/x", SmallView)
		_, small := r.listAs(Query{Scope: nodetest.Scope("small"), Frugal: true})
		_, large := r.listAs(Query{Scope: nodetest.Scope("large"), Frugal: true})
		if _, forwarded := errors.AsType[*NotHeld](large); small != nil || !forwarded || r.Sent() != 1 || r.lifeOf("large") != removed {
			t.Errorf("got %v and %v, with %d pods sent", small, large, r.Sent())
		}
		r.mustList("large")
	})
}

func TestNewViewEvictsDormantViewsButNoOtherCallersAwakeOne(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.Put("a/x", diskBudget/2)
		r.Put("b/x", diskBudget/2)
		r.mustList("a")
		other := Query{Scope: nodetest.Scope("b"), Caller: "other"}
		if _, err := r.listAs(other); !errors.Is(err, store.ErrOverBudget) || r.lifeOf("a") != awake || r.Health() == nil {
			t.Fatalf("got %v; the first view is %d", err, r.lifeOf("a"))
		}
		idle()
		if _, err := r.listAs(other); err != nil || r.lifeOf("a") != removed || r.Health() != nil {
			t.Errorf("got %v; the first view is %d", err, r.lifeOf("a"))
		}
	})
}

func TestEvictionNeverUncoversAnOlderView(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.Put("a/x", 10)
		r.mustList("")
		idle()
		newer := r.Put("a/x", 10)
		r.mustList("a")
		r.Cut()
		idle()
		// The wide view is now the one that was read last.
		r.mustList("b")
		if !r.evictOne() || r.lifeOf("a") != removed {
			t.Fatal("the narrow view was not evicted")
		}
		if got, err := r.list("a"); err == nil && got["a/x"] != newer {
			t.Errorf("got %v after version %d", got, newer)
		}
	})
}

func TestEvictedNameTakesAlongOnlyOlderViewsThatDisagreeOnIt(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*rig) uint64
		stays  bool
	}{
		"unchanged": {func(r *rig) uint64 { return r.Put("a/other", 10) }, true},
		"modified":  {func(r *rig) uint64 { return r.Put("a/x", 10) }, false},
		"deleted":   {func(r *rig) uint64 { return r.Delete("a/x") }, false},
	} {
		t.Run(name, func(t *testing.T) {
			withCatalog(t, func(t *testing.T, r *rig) {
				r.Put("a/x", 10)
				selected := r.selecting("reader", "a", "!absent")
				r.expectCount(selected, 1)
				idle()
				told := c.change(r)
				r.mustList("a/x")
				r.Cut()
				idle()
				// The selected view is now the one that was read last.
				r.expectCount(selected, 1)
				idle()
				if !r.evictOne() || r.lifeOf("a/x") != removed {
					t.Fatal("the name's view was not evicted")
				}
				older := r.index.find(selected.Scope, false)
				if stays := older != nil; stays != c.stays {
					t.Fatalf("the older view stays: %t", stays)
				}
				if c.stays && (&keeper{view: older}).Floor() != told {
					t.Errorf("it may catch up to less than version %d, which the node has told", told)
				}
			})
		})
	}
}

func TestWriteIsInAwakeAndCheapDormantViewsWhenItIsAnswered(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.mustList("dormant")
		idle()
		r.mustList("awake")
		first, err := r.write("dormant/x", 100)
		second, again := r.write("awake/x", 100)
		r.Cut()
		if err != nil || again != nil || r.lifeOf("dormant") != dormant {
			t.Fatalf("got %v and %v; the dormant view is %d", err, again, r.lifeOf("dormant"))
		}
		if r.mustList("dormant")["dormant/x"] != first || r.mustList("awake")["awake/x"] != second {
			t.Error("a write is missing offline")
		}
	})
}

func TestWriteThatACostlyViewMissesFailsOnlyTheReadsThatOverlapIt(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.mustList("")
		idle()
		r.Put("c/large", 100<<10)
		version, err := r.write("a/x", 100)
		if err != nil || r.Sent() != 0 {
			t.Fatalf("got %v, with %d pods sent", err, r.Sent())
		}
		r.Cut()
		for scope, want := range map[string]error{"": ErrBehind, "a": ErrBehind, "a/x": ErrBehind, "a/y": nil, "b": nil} {
			if _, err := r.list(scope); !errors.Is(err, want) {
				t.Errorf("%q gets %v, want %v", scope, err, want)
			}
		}
		r.Connect()
		if got := r.mustList("a"); got["a/x"] != version {
			t.Errorf("online it gets %v", got)
		}
	})
}

func TestWriteWaitsForAViewThatIsAboutToRecover(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.Put("a/y", 10<<10)
		r.mustList("a")
		r.Unavailable(2 * time.Second)
		time.Sleep(time.Second)
		version, err := r.write("a/x", 100)
		if err != nil {
			t.Fatal(err)
		}
		r.Cut()
		if got := r.mustList("a"); got["a/x"] != version {
			t.Errorf("offline it gets %v", got)
		}
	})
}

func TestOnlyTheFirstWriteWaitsForAViewThatDoesNotRecover(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.Put("a/y", 10<<10)
		r.mustList("a")
		r.Unavailable(time.Hour)
		synctest.Wait()
		for _, want := range []time.Duration{writeWait, 0} {
			began := time.Now()
			if _, err := r.write("a/x", 100); err != nil || time.Since(began) != want {
				t.Errorf("got %v after %s, want nil after %s", err, time.Since(began), want)
			}
		}
	})
}

func TestWriteIsNotAcknowledgedIfTheLinkDiesBeforeItsEvent(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.mustList("a")
		r.Silence()
		time.AfterFunc(time.Second, r.Cut)
		if _, err := r.write("a/x", 100); !errors.Is(err, uplink.ErrOffline) {
			t.Errorf("got %v", err)
		}
		r.mustList("a")
	})
}

func TestNoReadGoesBackOrMissesAWriteWhateverSleepsAndIsEvicted(t *testing.T) {
	keys, scopes := []string{"a/x", "a/y", "b/x"}, []string{"", "a", "b", "a/x"}
	for seed := range uint64(25) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			withCatalog(t, func(t *testing.T, r *rig) {
				random, written, answered := rand.New(rand.NewPCG(seed, 0)), map[string]uint64{}, map[string]map[string]uint64{}
				read := func(scope string) {
					got, err := r.list(scope)
					t.Logf("%q has %v, %v", scope, got, err)
					if err != nil {
						if r.Uplink.Online() {
							t.Fatal("the read fails online")
						}
						return
					}
					for _, key := range keys {
						if strings.HasPrefix(key, scope) && got[key] < max(written[key], answered[scope][key]) {
							t.Fatalf("that is after the answer %v and the writes %v", answered[scope], written)
						}
					}
					answered[scope] = got
				}
				step := func() {
					key, action := keys[random.IntN(len(keys))], random.IntN(7)
					t.Logf("action %d, key %q", action, key)
					switch {
					case action <= 1:
						idle()
					case action == 2:
						r.evictOne()
					case action == 3:
						r.Put(key, 20<<10)
					case action == 4 && r.Uplink.Online():
						var err error
						if written[key], err = r.write(key, 10); err != nil {
							t.Fatal(err)
						}
					default:
						read(scopes[random.IntN(len(scopes))])
					}
					synctest.Wait()
				}
				for range 12 {
					for range 8 {
						step()
					}
					r.Cut()
					for range 3 {
						step()
					}
					for _, i := range random.Perm(len(scopes)) {
						read(scopes[i])
					}
					idle()
					r.Connect()
				}
			})
		})
	}
}
