package podrefs

import (
	"slices"
	"testing"
)

var pod = []byte(`{"metadata":{"name":"p","annotations":{"secretName":"no"}},"spec":{"serviceAccountName":"account","imagePullSecrets":[{"name":"pull"},{}],
	"initContainers":[{"envFrom":[{"configMapRef":{"name":"init"}}]}],
	"containers":[{"name":"no","env":[{"name":"no","value":"no"},{"valueFrom":{"secretKeyRef":{"name":"env"}}},{"valueFrom":{"secretKeyRef":{"name":"env"}}}]}],
	"volumes":[{"name":"scratch","ephemeral":{}},{"persistentVolumeClaim":{"claimName":"stock"}},{"projected":{"sources":[{"configMap":{"name":"ca"}}]}}]},
	"status":{"resourceClaimStatuses":[{"name":"no","resourceClaimName":"gpu"}]}}`)

func TestPodNamesEachObjectOnce(t *testing.T) {
	want := []Reference{
		{Accounts, "account"}, {Secrets, "pull"}, {ConfigMaps, "init"}, {Secrets, "env"}, {VolumeClaims, "stock"}, {ConfigMaps, "ca"},
		{ResourceClaims, "gpu"}, {VolumeClaims, "p-scratch"},
	}
	if got := Of(pod); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func BenchmarkOf(b *testing.B) {
	b.ReportAllocs()
	for b.Loop() {
		Of(pod)
	}
}
