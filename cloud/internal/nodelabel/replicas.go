package nodelabel

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/fleet"
	"github.com/metarelay/metarelay/cloud/internal/reconcile"
	"github.com/metarelay/metarelay/cloud/internal/rights"
	"github.com/metarelay/metarelay/cloud/internal/summary"
)

// replica is the summary of a pod whose affinity shuns fleet.EdgeLabel. It is zero for any other, and for one that is being deleted.
type replica struct {
	key   summary.Key
	uid   types.UID
	node  string
	ready bool
}

func summarize(pod *corev1.Pod) replica {
	if pod.DeletionTimestamp != nil || !shunsEdges(pod.Spec.Affinity) {
		return replica{}
	}
	ready := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
	return replica{summary.Key{Namespace: pod.Namespace, Name: pod.Name}, pod.UID, pod.Spec.NodeName, ready}
}

// shunsEdges says whether a pod that is made in the same way cannot land on the Node of an edge.
func shunsEdges(affinity *corev1.Affinity) bool {
	if affinity == nil || affinity.NodeAffinity == nil || affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return false
	}
	shuns := func(r corev1.NodeSelectorRequirement) bool {
		return r.Key == fleet.EdgeLabel && r.Operator == corev1.NodeSelectorOpNotIn && slices.Contains(r.Values, "true")
	}
	terms := affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
	return len(terms) == 1 && slices.ContainsFunc(terms[0].MatchExpressions, shuns)
}

// mover deletes the replicas that were on a Node before it got its label, since an affinity counts only when a pod is scheduled.
// It spares the last one that is ready, as the cluster may have no other place for it.
type mover struct {
	cluster   *cluster.Cluster
	namespace string
	nodes     *fleet.Nodes
	replicas  *summary.Cache[replica]

	// spared is the last replica that the log has named. Only look uses it.
	spared types.UID
}

func (c *Controller) moveReplicas(ctx context.Context) {
	changed := summary.NewSignal()
	defer c.Nodes.Follow(changed)()
	wanted := rights.To(corev1.Resource("pods"), c.Namespace, "list", "watch", "delete")
	if !changed.Until(ctx, c.anyEdge) || !reconcile.AwaitRights(ctx, c.Cluster, controllers.NodeLabels, wanted) {
		return
	}
	m := &mover{cluster: c.Cluster, namespace: c.Namespace, nodes: c.Nodes, replicas: summary.New(c.Cluster.Typed.CoreV1().Pods(c.Namespace), summarize)}
	defer m.replicas.Follow(changed)()
	reconcile.Loop{Controller: controllers.NodeLabels, Pace: reconcile.NewPace(c.Cluster), Changed: changed, Look: m.look, Mend: m.move}.Run(ctx)
}

func (c *Controller) anyEdge() bool {
	for _, node := range c.Nodes.All() {
		if node.Edge {
			return true
		}
	}
	return false
}

// next returns the replica to move first, or the zero one, and whether it may go now.
func (m *mover) next() (next replica, mayGo bool) {
	var misplaced []replica
	ready := 0
	for _, r := range m.replicas.All() {
		if r.ready {
			ready++
		}
		if node, _ := m.nodes.Get(summary.Key{Name: r.node}); node.Edge {
			misplaced = append(misplaced, r)
		}
	}
	if len(misplaced) == 0 {
		return replica{}, false
	}
	next = slices.MinFunc(misplaced, func(a, b replica) int { return cmp.Compare(a.key.Name, b.key.Name) })
	if at := slices.IndexFunc(misplaced, func(r replica) bool { return !r.ready }); at >= 0 {
		next = misplaced[at]
	}
	return next, ready > 1 || ready == 1 && !next.ready
}

func (m *mover) look() (found reconcile.Findings) {
	switch r, mayGo := m.next(); {
	case mayGo:
		// With one key for all replicas, they go one at a time.
		found.Wrong = []summary.Key{{Name: m.namespace}}
	case r.uid != "" && r.uid != m.spared:
		m.spared = r.uid
		klog.InfoS("A replica stays on the Node of an edge until another one is ready", "pod", r.key.Name, "node", r.node,
			"toAllowIt", "kubectl label --overwrite node "+r.node+" "+fleet.EdgeLabel+"=false")
	}
	return found
}

func (m *mover) move(ctx context.Context, _ summary.Key) error {
	r, mayGo := m.next()
	if !mayGo {
		return nil
	}
	klog.InfoS("Moving a replica off the Node of an edge", "pod", r.key.Name, "node", r.node)
	err := m.cluster.Typed.CoreV1().Pods(m.namespace).Delete(ctx, r.key.Name, *metav1.NewPreconditionDeleteOptions(string(r.uid)))
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	return m.replicas.Await(ctx, r.key, func(now replica) bool { return now.uid != r.uid })
}
