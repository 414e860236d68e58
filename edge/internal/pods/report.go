package pods

import (
	"errors"
	"slices"

	"github.com/tidwall/gjson"
	corev1 "k8s.io/api/core/v1"
	kubejson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
)

// report is what the kubelet has said of one pod, through this edge.
type report struct {
	// Status is that of its last patch. It is stored only while the cluster lacks it.
	Status *Status `json:"status,omitempty"`
	// Started are the IDs of the running containers that it started behind the edge.
	Started []string `json:"started,omitempty"`
}

// after returns the report that follows a patch of the cluster's copy of a pod, which is what the kubelet has compared its own status with.
func (r report) after(cluster, patch []byte) (report, error) {
	merged, err := strategicpatch.StrategicMergePatch(cluster, patch, &corev1.Pod{})
	if err != nil {
		return r, err
	}
	var before, after corev1.Pod
	if err := errors.Join(kubejson.Unmarshal(cluster, &before), kubejson.Unmarshal(merged, &after)); err != nil {
		return r, err
	}
	if before.UID != after.UID {
		return r, errors.New("the patch is for another pod of this name")
	}
	status := statusOf(&after)
	if said := gjson.GetBytes(patch, `status.conditions.#(type=="Ready").status`); said.Exists() {
		status.Ready = said.Str == string(corev1.ConditionTrue)
	}
	next := report{Status: &status}
	for _, id := range status.Running {
		known := slices.ContainsFunc(containersOf(&before), func(c corev1.ContainerStatus) bool { return c.ContainerID == id })
		if !known || slices.Contains(r.Started, id) {
			next.Started = append(next.Started, id)
		}
	}
	return next, nil
}

// over returns the cluster's copy of a pod as the kubelet sees it.
func (r report) over(pod Pod) *Pod {
	if r.Status != nil {
		pod.Status = *r.Status
	}
	pod.Direct = slices.ContainsFunc(pod.Running, func(id string) bool { return !slices.Contains(r.Started, id) })
	return &pod
}
