// Package nodelabel labels the Node of every edge that has joined, and moves the cloud's replicas off it.
// It never changes a label that is there: "false" is how an operator lets the cloud share a machine with an edge.
package nodelabel

import (
	"context"
	"fmt"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/fleet"
	"github.com/metarelay/metarelay/cloud/internal/reconcile"
	"github.com/metarelay/metarelay/cloud/internal/summary"
)

// Controller adds fleet.EdgeLabel.
type Controller struct {
	Cluster   *cluster.Cluster
	Nodes     *fleet.Nodes
	Authority *authority.Authority
	// Namespace is that of the replicas.
	Namespace string
}

// Lead works until ctx ends.
func (c *Controller) Lead(ctx context.Context) error {
	if !reconcile.AwaitRights(ctx, c.Cluster, controllers.NodeLabels, fleet.Rights("get", "patch")) {
		return nil
	}
	var moving sync.WaitGroup
	defer moving.Wait()
	moving.Go(func() { c.moveReplicas(ctx) })

	changed := summary.NewSignal()
	defer c.Nodes.Follow(changed)()
	defer c.Authority.OnJoin(changed.Raise)()
	reconcile.Loop{Controller: controllers.NodeLabels, Pace: reconcile.NewPace(c.Cluster), Changed: changed, Look: c.look, Mend: c.label}.Run(ctx)
	return nil
}

func (c *Controller) look() (found reconcile.Findings) {
	for key, node := range c.Nodes.All() {
		if !node.Labelled && c.Authority.HasJoined(key.Name) {
			found.Wrong = append(found.Wrong, key)
		}
	}
	return found
}

func (c *Controller) label(ctx context.Context, key summary.Key) error {
	nodes := c.Cluster.Typed.CoreV1().Nodes()
	node, err := nodes.Get(ctx, key.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	if err != nil || metav1.HasLabel(node.ObjectMeta, fleet.EdgeLabel) {
		return err
	}
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q,"labels":{%q:"true"}}}`, node.ResourceVersion, fleet.EdgeLabel)
	if _, err := nodes.Patch(ctx, key.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
		return err
	}
	klog.InfoS("Labelled the Node of an edge", "node", key.Name, "label", fleet.EdgeLabel)
	return nil
}
