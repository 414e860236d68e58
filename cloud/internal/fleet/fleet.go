// Package fleet has what the leader's controllers know about the cluster's Nodes.
package fleet

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/rights"
	"github.com/metarelay/metarelay/cloud/internal/summary"
)

const (
	// AutonomyAnnotation says how long a Node's pods stay in place during an outage.
	AutonomyAnnotation = "metarelay.io/autonomy"
	// EdgeLabel marks the Node of an edge. NodeRestriction keeps a kubelet from changing a label with this prefix.
	EdgeLabel = "node-restriction.kubernetes.io/metarelay-edge"
)

// OutageTaints are the keys of the taints by which the cluster evicts the pods of a node that is offline.
var OutageTaints = [...]string{corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable}

// Node is the summary of a Node. A heartbeat does not change it.
type Node struct {
	UID types.UID
	// Autonomy is the text of AutonomyAnnotation, if Annotated.
	Autonomy  string
	Annotated bool
	// Labelled says that EdgeLabel is there, with any value, and Edge that it is "true".
	Labelled, Edge bool
	// Reachable says that the kubelet reports, whether or not it is ready.
	Reachable bool
	// TaintedAt is when the Node got an outage's NoExecute taint, or zero.
	TaintedAt time.Time
}

// Nodes is the one cache of Nodes that the controllers share.
type Nodes = summary.Cache[Node]

// NewNodes returns a cache that nobody follows yet.
func NewNodes(c *cluster.Cluster) *Nodes { return summary.New(c.Typed.CoreV1().Nodes(), summarize) }

// Rights are those that following the Nodes takes, and any more verbs on them.
func Rights(more ...string) []rights.Right {
	return rights.To(corev1.Resource("nodes"), "", append([]string{"list", "watch"}, more...)...)
}

func summarize(object *corev1.Node) Node {
	node := Node{UID: object.UID, Edge: object.Labels[EdgeLabel] == "true"}
	node.Autonomy, node.Annotated = object.Annotations[AutonomyAnnotation]
	_, node.Labelled = object.Labels[EdgeLabel]
	for _, condition := range object.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			node.Reachable = condition.Status != corev1.ConditionUnknown
		}
	}
	for _, taint := range object.Spec.Taints {
		if taint.Effect == corev1.TaintEffectNoExecute && taint.TimeAdded != nil && slices.Contains(OutageTaints[:], taint.Key) {
			node.TaintedAt = taint.TimeAdded.UTC()
		}
	}
	return node
}
