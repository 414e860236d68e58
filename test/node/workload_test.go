//go:build linux && node

package node

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/realnode/probe"
)

// workload is a pod of the probe, or several. None knows of the relay.
type workload struct {
	app    string
	args   []string
	labels map[string]string
	// stocked gives it the shop's ConfigMap, Secret and claim, and a token for another audience.
	stocked     bool
	hostNetwork bool
}

func (s shop) template(w workload) corev1.PodTemplateSpec {
	labels := map[string]string{"app": w.app, "shop": s.Name}
	maps.Copy(labels, w.labels)
	container := corev1.Container{
		Name: "probe", Image: realnode.ProbeImage, Command: append([]string{"probe"}, w.args...),
		VolumeMounts: []corev1.VolumeMount{{Name: "records", MountPath: probe.Dir}},
		ReadinessProbe: &corev1.Probe{
			ProbeHandler:  corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/ready", Port: intstr.Parse(probe.Port)}},
			PeriodSeconds: 1, TimeoutSeconds: 5,
		},
	}
	for _, v := range [][2]string{{"POD_NAME", "metadata.name"}, {"POD_UID", "metadata.uid"}, {"POD_IP", "status.podIP"}} {
		container.Env = append(container.Env, corev1.EnvVar{Name: v[0], ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: v[1]}}})
	}
	volumes := []corev1.Volume{{Name: "records", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: probe.Dir}}}}
	if w.stocked {
		for _, volume := range s.stock() {
			volumes = append(volumes, volume)
			container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: volume.Name, MountPath: "/volumes/" + volume.Name})
		}
	}
	return corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{
		NodeSelector: map[string]string{corev1.LabelHostname: s.Name}, ServiceAccountName: "staff", HostNetwork: w.hostNetwork,
		Containers: []corev1.Container{container}, Volumes: volumes,
	}}
}

func (s shop) stock() []corev1.Volume {
	token := corev1.VolumeProjection{ServiceAccountToken: &corev1.ServiceAccountTokenProjection{Audience: "bank", Path: "value"}}
	return []corev1.Volume{
		{Name: "settings", VolumeSource: corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: s.Name}}}},
		{Name: "key", VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: s.Name}}},
		{Name: "stock", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: s.Name}}},
		{Name: "token", VolumeSource: corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{token}}}},
	}
}

// nameOf is the name of an app's bare pod in the shop, or of its Deployment.
func (s shop) nameOf(app string) string { return app + "-" + s.Name }

func (s shop) deploymentPath(app string) string {
	return "/apis/apps/v1/namespaces/" + s.Namespace + "/deployments/" + s.nameOf(app)
}

func (s shop) createPod(w workload) {
	s.T.Helper()
	template := s.template(w)
	template.Name = s.nameOf(w.app)
	body, err := json.Marshal(corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec})
	s.Must(err)
	s.Do(s.Cluster.Cluster, http.MethodPost, s.Path("pods"), string(body))
}

// createDeployment makes one of two pods, which a rollout replaces one by one, slowly enough for a cut to fall within it.
func (s shop) createDeployment(w workload) {
	s.T.Helper()
	body, err := json.Marshal(appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Name: s.nameOf(w.app)}, Spec: appsv1.DeploymentSpec{
		Replicas: new(int32(2)), MinReadySeconds: 2, Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": w.app, "shop": s.Name}}, Template: s.template(w),
	}})
	s.Must(err)
	s.Do(s.Cluster.Cluster, http.MethodPost, "/apis/apps/v1/namespaces/"+s.Namespace+"/deployments", string(body))
}

func isReady(pod corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}
