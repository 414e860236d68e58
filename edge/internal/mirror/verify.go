package mirror

import (
	"context"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
)

// verify compares the view with the disk, and then with the cloud.
func (r *runner) verify(ctx context.Context) {
	if r.replica.Loaded() == nil || r.damaged {
		return
	}
	if len(r.lostBodies()) == 0 && r.replica.Disk.Members(func(*store.Object) error { return nil }) == nil {
		r.step(ctx, Input{Kind: Check})
		return
	}
	r.fail(ctx, store.ErrLost)
}

func (r *runner) lostBodies() sets.Set[string] {
	lost := sets.New[string]()
	for o := range r.replica.Loaded().Objects(snapshot.Range{}, nil) {
		if !r.replica.Bodies.OnDisk(o) {
			lost.Insert(o.Key)
		}
	}
	return lost
}

// findDamage prepares the next subscription to bring what the disk lacks.
func (r *runner) findDamage() {
	klog.ErrorS(nil, "A view differs on disk, and will be written again", "scope", r.replica.Scope.String())
	r.keeper.Repaired()
	r.damaged, r.staging.lost = true, r.lostBodies()
	r.staging.clear()
}
