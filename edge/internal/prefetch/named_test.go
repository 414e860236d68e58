package prefetch

import (
	"slices"
	"testing"
)

func TestPodNamesObjectsInEachOfItsPlaces(t *testing.T) {
	const pod = `{"metadata":{"namespace":"shop","name":"till"},"status":{"resourceClaimStatuses":[{"name":"x","resourceClaimName":"made"},{"name":"y"}]},"spec":{
		"containers":[{"name":"bare"},{"env":[{"name":"A","value":"1"},{"valueFrom":{"secretKeyRef":{"name":"s1"}}},{"valueFrom":{"configMapKeyRef":{"name":"c1"}}}]}],
		"initContainers":[{"envFrom":[{"secretRef":{"name":"s2"}},{"configMapRef":{"name":"c2"}}]}],
		"imagePullSecrets":[{"name":"s3"},{"name":""},{}],"resourceClaims":[{"name":"x","resourceClaimTemplateName":"t"},{"resourceClaimName":"own"}],
		"volumes":[{"name":"e","emptyDir":{}},{"persistentVolumeClaim":{"claimName":"p"}},{"name":"scratch","ephemeral":{}},
			{"secret":{"secretName":"s4"}},{"configMap":{"name":"c3"}},{"csi":{"nodePublishSecretRef":{"name":"s6"}}},
			{"projected":{"sources":[{"serviceAccountToken":{}},{"secret":{"name":"s5"}},{"configMap":{"name":"c4"}}]}}]}}`
	var got, want []string
	for _, scope := range namedBy([]byte(pod)) {
		got = append(got, scope.Namespace+" "+scope.Resource+" "+scope.Fields)
	}
	for resource, names := range map[string][]string{
		"secrets": {"s1", "s2", "s3", "s4", "s5", "s6"}, "configmaps": {"c1", "c2", "c3", "c4"}, "resourceclaims": {"own", "made"}, "persistentvolumeclaims": {"p", "till-scratch"},
	} {
		for _, name := range names {
			want = append(want, "shop "+resource+" metadata.name="+name)
		}
	}
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if scopes := namedBy([]byte(`{"spec":{"containers":[{"name":"c"}]}}`)); len(scopes) > 0 {
		t.Errorf("a pod that names nothing needs %v", scopes)
	}
}
