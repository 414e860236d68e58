// Package rollout upgrades the edge's DaemonSet a few nodes at a time.
// The cluster's own rolling update counts offline nodes as unavailable, so it either stops at them or must be allowed to replace all pods at once.
package rollout

import (
	"context"
	"fmt"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/fleet"
	"github.com/metarelay/metarelay/cloud/internal/reconcile"
	"github.com/metarelay/metarelay/cloud/internal/rights"
	"github.com/metarelay/metarelay/cloud/internal/summary"
)

// Controller deletes the outdated pods of the annotated DaemonSets in the relay's namespace. The cluster makes the new ones.
type Controller struct {
	cluster   *cluster.Cluster
	namespace string
	nodes     *fleet.Nodes
	sets      *summary.Cache[daemonSet]
	revisions *summary.Cache[revision]
	pods      *summary.Cache[pod]
}

// New returns a controller for the DaemonSets of one namespace.
func New(c *cluster.Cluster, nodes *fleet.Nodes, namespace string) *Controller {
	return &Controller{
		cluster: c, namespace: namespace, nodes: nodes,
		sets:      summary.New(c.Typed.AppsV1().DaemonSets(namespace), summarizeSet),
		revisions: summary.New(c.Typed.AppsV1().ControllerRevisions(namespace), summarizeRevision),
		pods:      summary.New(c.Typed.CoreV1().Pods(namespace), summarizePod),
	}
}

// Lead works until ctx ends. It follows nothing but the DaemonSets until one is annotated.
func (c *Controller) Lead(ctx context.Context) error {
	if !reconcile.AwaitRights(ctx, c.cluster, controllers.EdgeUpgrades, rights.To(appsv1.Resource("daemonsets"), c.namespace, "list", "watch")) {
		return nil
	}
	changed := summary.NewSignal()
	defer c.sets.Follow(changed)()
	wanted := slices.Concat(
		fleet.Rights(),
		rights.To(appsv1.Resource("controllerrevisions"), c.namespace, "list", "watch"),
		rights.To(corev1.Resource("pods"), c.namespace, "list", "watch", "delete"),
	)
	if !changed.Until(ctx, func() bool { return len(c.annotated()) > 0 }) || !reconcile.AwaitRights(ctx, c.cluster, controllers.EdgeUpgrades, wanted) {
		return nil
	}
	defer c.nodes.Follow(changed)()
	defer c.revisions.Follow(changed)()
	defer c.pods.Follow(changed)()
	reconcile.Loop{Controller: controllers.EdgeUpgrades, Pace: reconcile.NewPace(c.cluster), Changed: changed, Look: c.look, Mend: c.advance}.Run(ctx)
	return nil
}

func (c *Controller) annotated() map[summary.Key]daemonSet {
	sets := map[summary.Key]daemonSet{}
	for key, set := range c.sets.All() {
		if set != (daemonSet{}) {
			sets[key] = set
		}
	}
	return sets
}

func (c *Controller) look() (found reconcile.Findings) {
	if !c.nodes.Synced() || !c.revisions.Synced() || !c.pods.Synced() {
		return found
	}
	for key, set := range c.annotated() {
		replace, next := c.stateOf(set).plan(time.Now())
		found.LookAgainAt(next)
		if len(replace) > 0 || set.badBudget {
			found.Wrong = append(found.Wrong, key)
		}
	}
	return found
}

func (c *Controller) stateOf(set daemonSet) state {
	s := state{set: set, revisions: map[string]int64{}, pods: map[summary.Key]pod{}, nodes: map[string]fleet.Node{}}
	for _, r := range c.revisions.All() {
		if r.owner == set.uid {
			s.revisions[r.hash] = r.number
		}
	}
	for key, p := range c.pods.All() {
		if p.owner != set.uid {
			continue
		}
		s.pods[key] = p
		if node, exists := c.nodes.Get(summary.Key{Name: p.node}); exists {
			s.nodes[p.node] = node
		}
	}
	return s
}

// advance replaces one pod. That changes the cache, so the next look finds the next.
func (c *Controller) advance(ctx context.Context, key summary.Key) error {
	set, annotated := c.annotated()[key]
	if !annotated {
		return nil
	}
	if set.badBudget {
		return fmt.Errorf("the DaemonSet's %s is neither a number nor a percentage", budgetAnnotation)
	}
	s := c.stateOf(set)
	replace, _ := s.plan(time.Now())
	if len(replace) == 0 {
		return nil
	}
	return c.replace(ctx, replace[0], s.pods[replace[0]])
}

// replace returns when the cache has the deletion, so that the next plan counts it.
func (c *Controller) replace(ctx context.Context, key summary.Key, old pod) error {
	err := c.cluster.Typed.CoreV1().Pods(c.namespace).Delete(ctx, key.Name, *metav1.NewPreconditionDeleteOptions(string(old.uid)))
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	klog.InfoS("Upgrading a node's edge", "node", old.node, "pod", key.Name)
	return c.pods.Await(ctx, key, func(p pod) bool { return p.uid != old.uid || p.deleted })
}
