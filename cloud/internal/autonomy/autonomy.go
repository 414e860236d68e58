// Package autonomy keeps the pods of an annotated Node in place while it is offline.
//
// It lifts the limit from each pod's tolerations of an outage, and puts it back when the Node's time is nearly up or its annotation
// has gone. A longer limit would not do: the cluster never moves an eviction that it has scheduled, not even for another taint.
package autonomy

import (
	"context"
	"sync"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/fleet"
	"github.com/metarelay/metarelay/cloud/internal/reconcile"
	"github.com/metarelay/metarelay/cloud/internal/rights"
	"github.com/metarelay/metarelay/cloud/internal/summary"
)

// markerName is a Lease that exists while any pod may have a lifted limit. Without it, and without an annotated Node, a leader reads no pods.
const markerName = "metarelay-autonomy"

// Controller keeps pods in place.
type Controller struct {
	Cluster         *cluster.Cluster
	Nodes           *fleet.Nodes
	SystemNamespace string
	// Namespaces, if any, are the only ones whose pods it changes.
	Namespaces []string
}

// Lead works until ctx ends.
func (c *Controller) Lead(ctx context.Context) error {
	wanted := fleet.Rights()
	for _, namespace := range c.namespaces() {
		wanted = append(wanted, rights.To(corev1.Resource("pods"), namespace, "get", "list", "watch", "patch")...)
	}
	if !reconcile.AwaitRights(ctx, c.Cluster, controllers.Autonomy, wanted) {
		return nil
	}
	var reporting sync.WaitGroup
	defer reporting.Wait()
	reporting.Go(func() { c.reportBadValues(ctx) })

	changed := summary.NewSignal()
	defer c.Nodes.Follow(changed)()
	if c.marked(ctx) {
		c.keepPods(ctx)
	}
	for changed.Until(ctx, func() bool { return anyAnnotated(c.Nodes) }) && c.mark(ctx) {
		c.keepPods(ctx)
	}
	return nil
}

func (c *Controller) namespaces() []string {
	if len(c.Namespaces) == 0 {
		return []string{metav1.NamespaceAll}
	}
	return c.Namespaces
}

func anyAnnotated(nodes *fleet.Nodes) bool {
	for _, node := range nodes.All() {
		if node.Annotated {
			return true
		}
	}
	return false
}

// keepPods returns when no Node is annotated and all is undone.
func (c *Controller) keepPods(ctx context.Context) {
	// A cache trails the patches. Only a new list shows that the last of them have been undone.
	for patched := true; patched && ctx.Err() == nil; {
		patched = c.newKeeper().run(ctx)
	}
	if ctx.Err() == nil {
		c.unmark(ctx)
	}
}

func (c *Controller) marked(ctx context.Context) bool {
	found := false
	reconcile.Retry(ctx, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
		defer cancel()
		_, err := c.Cluster.Typed.CoordinationV1().Leases(c.SystemNamespace).Get(ctx, markerName, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		found = err == nil
		return err
	})
	return found
}

func (c *Controller) mark(ctx context.Context) bool {
	return reconcile.Retry(ctx, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
		defer cancel()
		marker := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: markerName}}
		_, err := c.Cluster.Typed.CoordinationV1().Leases(c.SystemNamespace).Create(ctx, marker, metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) {
			return nil
		}
		return err
	})
}

func (c *Controller) unmark(ctx context.Context) {
	ctx, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
	defer cancel()
	// A marker that stays costs the next leader one list.
	_ = c.Cluster.Typed.CoordinationV1().Leases(c.SystemNamespace).Delete(ctx, markerName, metav1.DeleteOptions{})
}
