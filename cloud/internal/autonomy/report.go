package autonomy

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/fleet"
	"github.com/metarelay/metarelay/cloud/internal/reconcile"
	"github.com/metarelay/metarelay/cloud/internal/summary"
)

// reportBadValues logs each value that cannot be read, once for each Node, and gives the Node an Event.
func (c *Controller) reportBadValues(ctx context.Context) {
	changed, pace := summary.NewSignal(), reconcile.NewPace(c.Cluster)
	defer c.Nodes.Follow(changed)()
	reported := map[string]badValue{}
	changed.Until(ctx, func() bool {
		found := c.badValues()
		for name, bad := range found {
			if reported[name] != bad && pace.Wait(ctx) == nil {
				c.report(ctx, name, bad)
			}
		}
		reported = found
		return false
	})
}

type badValue struct {
	uid     types.UID
	message string
}

func (c *Controller) badValues() map[string]badValue {
	found := map[string]badValue{}
	for key, node := range c.Nodes.All() {
		if !node.Annotated {
			continue
		}
		if _, err := parseDuration(node.Autonomy); err != nil {
			found[key.Name] = badValue{node.UID, fmt.Sprintf("%s is %.40q: %v. Pods that are kept stay so, and no other is kept until it is mended.", fleet.AutonomyAnnotation, node.Autonomy, err)}
		}
	}
	return found
}

func (c *Controller) report(ctx context.Context, node string, bad badValue) {
	klog.InfoS("A Node's annotation cannot be read", "node", node, "problem", bad.message)
	ctx, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
	defer cancel()
	now := metav1.Now()
	event := &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{GenerateName: "metarelay-autonomy-"},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node, UID: bad.uid},
		Source:         corev1.EventSource{Component: "metarelay-cloud"},
		Type:           corev1.EventTypeWarning, Reason: "InvalidAutonomy", Message: bad.message,
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}
	// The log has said it, if the cloud may make no Events.
	_, _ = c.Cluster.Typed.CoreV1().Events(metav1.NamespaceDefault).Create(ctx, event, metav1.CreateOptions{})
}
