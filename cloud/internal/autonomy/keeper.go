package autonomy

import (
	"context"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/fleet"
	"github.com/metarelay/metarelay/cloud/internal/reconcile"
	"github.com/metarelay/metarelay/cloud/internal/summary"
)

// keeper follows the pods for as long as there is something to keep or to undo.
type keeper struct {
	cluster *cluster.Cluster
	nodes   *fleet.Nodes
	// pods has a cache for each namespace, or one for all.
	pods    []*summary.Cache[pod]
	patched atomic.Bool
}

func (c *Controller) newKeeper() *keeper {
	k := &keeper{cluster: c.Cluster, nodes: c.Nodes}
	for _, namespace := range c.namespaces() {
		k.pods = append(k.pods, summary.New(c.Cluster.Typed.CoreV1().Pods(namespace), summarize))
	}
	return k
}

// run says whether it may have changed a pod.
func (k *keeper) run(ctx context.Context) (patched bool) {
	changed := summary.NewSignal()
	defer k.nodes.Follow(changed)()
	for _, pods := range k.pods {
		defer pods.Follow(changed)()
	}
	reconcile.Loop{Controller: controllers.Autonomy, Pace: reconcile.NewPace(k.cluster), Changed: changed, Look: k.look, Mend: k.mend}.Run(ctx)
	return k.patched.Load()
}

func (k *keeper) look() (found reconcile.Findings) {
	if !k.nodes.Synced() {
		return found
	}
	found.Finished = !anyAnnotated(k.nodes)
	now := time.Now()
	var canWait []summary.Key
	for _, pods := range k.pods {
		found.Finished = found.Finished && pods.Synced()
		for key, p := range pods.All() {
			node, _ := k.nodes.Get(summary.Key{Name: p.node})
			want, next := p.wanted(node, now)
			found.LookAgainAt(next)
			found.Finished = found.Finished && !p.recorded
			switch {
			case p.is(want):
			case node.TaintedAt.IsZero():
				canWait = append(canWait, key)
			default:
				found.Wrong = append(found.Wrong, key)
			}
		}
	}
	found.Wrong = append(found.Wrong, canWait...)
	return found
}

func (k *keeper) mend(ctx context.Context, key summary.Key) error {
	pods := k.cluster.Typed.CoreV1().Pods(key.Namespace)
	object, err := pods.Get(ctx, key.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	if err != nil {
		return err
	}
	p := summarize(object)
	node, _ := k.nodes.Get(summary.Key{Name: p.node})
	want, _ := p.wanted(node, time.Now())
	if p.is(want) {
		return nil
	}
	patch, err := patchFor(object, want)
	if err != nil {
		return err
	}
	k.patched.Store(true)
	_, err = pods.Patch(ctx, key.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
