package catalog

import (
	"fmt"
	"testing"
	"time"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/selector"
)

type kubeletOnly struct{}

func (kubeletOnly) Is(caller string) bool         { return caller == "kubelet" }
func (kubeletOnly) Needs(*selector.Selector) bool { return true }

func (r *rig) kubeletLists(scope string) {
	r.t.Helper()
	if _, err := r.listAs(Query{Scope: nodetest.Scope(scope), Caller: "kubelet"}); err != nil {
		r.t.Fatal(err)
	}
}

func TestWhatAnEssentialCallerFoundInAnothersViewOutlastsThat(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.Put("a/claim", 10)
		r.mustList("a")
		r.kubeletLists("a/claim")
		idle()
		version := r.Put("a/claim", 20)
		for r.lifeOf("a") != removed {
			if !r.evictOne() {
				t.Fatal("the wide view cannot go")
			}
		}
		r.Cut()
		if got := r.mustList("a/claim"); got["a/claim"] != version || r.evictOne() {
			t.Errorf("the node has %v, not version %d, or can evict it", got, version)
		}
	})
}

func TestEssentialCallerHasNoPartInTheLimitOnViews(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		for i := range r.options.MaxViews + 5 {
			r.kubeletLists(fmt.Sprint("a/", i))
		}
		r.mustList("b")
		idle()
		if r.lifeOf("a/0") != awake || r.lifeOf("b") != dormant {
			t.Errorf("the kubelet's first view is %d, and the other's %d", r.lifeOf("a/0"), r.lifeOf("b"))
		}
	})
}

func TestPinEndsForWhatIsEmptyAndUnreadOrInsideAnother(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.Put("a/claim", 10)
		r.Put("b/x", 10)
		for _, scope := range []string{"a/claim", "a/gone", "b/x", "b"} {
			r.kubeletLists(scope)
		}
		for _, v := range r.index.all() {
			v.replica.Disk.Mark(func(marks *store.Marks) { marks.UsedAt = time.Now().Add(-3 * r.options.ResyncPeriod) })
			v.checkAt.Store(0)
		}
		idle()
		idle()
		for scope, want := range map[string]bool{"a/claim": true, "a/gone": false, "b/x": false, "b": true} {
			if got := r.lifeOf(scope) == awake; got != want {
				t.Errorf("%s is awake: %v", scope, got)
			}
		}
	})
}
