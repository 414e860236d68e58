package rollout

import (
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// budgetAnnotation hands a DaemonSet with the strategy OnDelete to this controller. Its value is a number of nodes, or a percentage.
const budgetAnnotation = "metarelay.io/max-unavailable"

// daemonSet is zero for one that is not this controller's.
type daemonSet struct {
	uid types.UID
	// nodes is how many have a pod of the set, or should.
	nodes          int
	maxUnavailable int
	minReady       time.Duration
	// badBudget says that the annotation cannot be read.
	badBudget bool
}

func summarizeSet(object *appsv1.DaemonSet) daemonSet {
	text, annotated := object.Annotations[budgetAnnotation]
	if !annotated || object.Spec.UpdateStrategy.Type != appsv1.OnDeleteDaemonSetStrategyType || object.DeletionTimestamp != nil {
		return daemonSet{}
	}
	desired := int(object.Status.DesiredNumberScheduled)
	budget, err := intstr.GetScaledValueFromIntOrPercent(new(intstr.Parse(text)), desired, true)
	return daemonSet{
		uid: object.UID, nodes: desired + int(object.Status.NumberMisscheduled),
		maxUnavailable: budget, badBudget: err != nil || budget < 0, minReady: time.Duration(object.Spec.MinReadySeconds) * time.Second,
	}
}

type revision struct {
	owner  types.UID
	hash   string
	number int64
}

func summarizeRevision(object *appsv1.ControllerRevision) revision {
	return revision{ownerOf(object), object.Labels[appsv1.DefaultDaemonSetUniqueLabelKey], object.Revision}
}

type pod struct {
	uid, owner     types.UID
	node, hash     string
	deleted, ready bool
	readyAt        time.Time
}

func summarizePod(object *corev1.Pod) pod {
	p := pod{
		uid: object.UID, owner: ownerOf(object), node: nodeOf(object),
		hash: object.Labels[appsv1.DefaultDaemonSetUniqueLabelKey], deleted: object.DeletionTimestamp != nil,
	}
	for _, condition := range object.Status.Conditions {
		if condition.Type == corev1.PodReady && condition.Status == corev1.ConditionTrue {
			p.ready, p.readyAt = true, condition.LastTransitionTime.UTC()
		}
	}
	return p
}

func ownerOf(object metav1.Object) types.UID {
	if owner := metav1.GetControllerOfNoCopy(object); owner != nil {
		return owner.UID
	}
	return ""
}

// nodeOf returns a pod's node. Until it is scheduled, a DaemonSet's pod names that in its affinity.
func nodeOf(object *corev1.Pod) string {
	affinity := object.Spec.Affinity
	if object.Spec.NodeName != "" || affinity == nil || affinity.NodeAffinity == nil || affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return object.Spec.NodeName
	}
	for _, term := range affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
		for _, field := range term.MatchFields {
			if field.Key == metav1.ObjectNameField && field.Operator == corev1.NodeSelectorOpIn && len(field.Values) == 1 {
				return field.Values[0]
			}
		}
	}
	return ""
}
