package autonomy

import (
	"encoding/json"
	"math"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/metarelay/metarelay/cloud/internal/fleet"
)

// recordAnnotation is on a pod while a limit is lifted. It has the pod's own tolerationSeconds, as JSON, by the taint's key.
const recordAnnotation = "metarelay.io/toleration-seconds"

const unlimited = math.MaxInt64

// lifts says, for each of fleet.OutageTaints, whether the limit of its toleration is lifted.
type lifts [len(fleet.OutageTaints)]bool

// pod is the summary of a pod. It is zero for one that is being deleted.
type pod struct {
	node string
	// own is how many seconds the pod tolerates each taint without autonomy.
	own      [len(fleet.OutageTaints)]int64
	lifted   lifts
	recorded bool
}

func summarize(object *corev1.Pod) pod {
	if object.DeletionTimestamp != nil {
		return pod{}
	}
	text, recorded := object.Annotations[recordAnnotation]
	var record map[string]int64
	if json.Unmarshal([]byte(text), &record) != nil {
		record = nil
	}
	p := pod{node: object.Spec.NodeName, recorded: recorded}
	for i, taint := range fleet.OutageTaints {
		at := deciding(object.Spec.Tolerations, taint)
		if at < 0 {
			continue // it would be evicted at once
		}
		toleration := object.Spec.Tolerations[at]
		seconds, inRecord := record[taint]
		switch {
		case toleration.TolerationSeconds != nil:
			p.own[i] = *toleration.TolerationSeconds
		case inRecord && toleration.Key == taint && toleration.Effect == corev1.TaintEffectNoExecute:
			p.own[i], p.lifted[i] = seconds, true
		default:
			p.own[i] = unlimited
		}
	}
	return p
}

// deciding returns the index of the toleration that the cluster goes by for a taint, which is the first that matches, or -1.
func deciding(tolerations []corev1.Toleration, taint string) int {
	return slices.IndexFunc(tolerations, func(t corev1.Toleration) bool {
		effect := t.Effect == "" || t.Effect == corev1.TaintEffectNoExecute
		value := t.Operator == corev1.TolerationOpExists || t.Value == ""
		return effect && value && (t.Key == "" || t.Key == taint)
	})
}

// wanted says which limits should be lifted now, and when that next changes by itself, if ever.
func (p pod) wanted(node fleet.Node, now time.Time) (want lifts, next time.Time) {
	if !node.Annotated {
		return want, next
	}
	autonomy, err := parseDuration(node.Autonomy)
	if err != nil {
		return p.lifted, next
	}
	for i, own := range p.own {
		if own >= int64(autonomy/time.Second) {
			continue
		}
		// The cluster counts the pod's own seconds from when it gets them back.
		end := node.TaintedAt.Add(autonomy - time.Duration(max(own, 0))*time.Second)
		switch {
		case node.TaintedAt.IsZero():
			want[i] = true
		case now.Before(end):
			want[i] = true
			if next.IsZero() || end.Before(next) {
				next = end
			}
		}
	}
	return want, next
}

// is says whether the pod needs no change.
func (p pod) is(want lifts) bool { return p.lifted == want && p.recorded == (want != lifts{}) }

// podPatch is a merge patch that fails if the pod has changed.
type podPatch struct {
	Metadata struct {
		ResourceVersion string             `json:"resourceVersion"`
		Annotations     map[string]*string `json:"annotations"`
	} `json:"metadata"`
	Spec struct {
		Tolerations []corev1.Toleration `json:"tolerations"`
	} `json:"spec"`
}

// patchFor changes tolerations only as the apiserver allows: it adds some, and changes the seconds of others.
func patchFor(object *corev1.Pod, want lifts) ([]byte, error) {
	p, tolerations, record := summarize(object), slices.Clone(object.Spec.Tolerations), map[string]int64{}
	for i, taint := range fleet.OutageTaints {
		at := deciding(tolerations, taint)
		if want[i] {
			record[taint] = p.own[i]
		}
		switch {
		case want[i] == p.lifted[i]:
		case !want[i]:
			tolerations[at].TolerationSeconds = &p.own[i]
		case at >= 0 && tolerations[at].Key == taint:
			tolerations[at].TolerationSeconds = nil
		default:
			// A toleration without a key is for other taints too, so it stays as it is, behind one for this taint alone.
			tolerations = slices.Insert(tolerations, 0, corev1.Toleration{Key: taint, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute})
		}
	}
	var patch podPatch
	patch.Metadata.ResourceVersion = object.ResourceVersion
	patch.Metadata.Annotations = map[string]*string{recordAnnotation: nil}
	patch.Spec.Tolerations = tolerations
	if len(record) > 0 {
		text, err := json.Marshal(record)
		if err != nil {
			return nil, err
		}
		patch.Metadata.Annotations[recordAnnotation] = new(string(text))
	}
	return json.Marshal(patch)
}
