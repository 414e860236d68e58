package cluster

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"k8s.io/client-go/rest"
)

func TestFailingReadyzHoldsBackANoOnlyForAsLongAsAStartTakes(t *testing.T) {
	for name, c := range map[string]struct {
		code             int
		checks, unsynced string
		grace            time.Duration
	}{
		"a key service is down":   {http.StatusInternalServerError, "[-]kms-providers failed: reason withheld", "", 0},
		"the cloud may not ask":   {http.StatusForbidden, "", "", 0},
		"a Secret cannot be read": {http.StatusInternalServerError, "[-]informer-sync failed: reason withheld", "[*v1.Secret]", informerGrace},
		"RBAC is still loading":   {http.StatusInternalServerError, "[-]informer-sync failed: reason withheld", "[*v1.Secret *v1.RoleBinding]", authorizerGrace},
		"a hook has not finished": {http.StatusInternalServerError, "[-]poststarthook/rbac/bootstrap-roles failed: reason withheld", "", hookGrace},
	} {
		api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(c.code)
			fmt.Fprint(w, map[string]string{"/readyz": c.checks, "/readyz/informer-sync": c.unsynced}[r.URL.Path])
		}))
		kube, err := New(&rest.Config{Host: api.URL}, 1, 1)
		if err != nil {
			t.Fatal(err)
		}
		for _, failingFor := range []time.Duration{c.grace / 2, c.grace} {
			kube.startup.unreadySince = time.Now().Add(-failingFor)
			if err := kube.Ready(t.Context()); (err == nil) != (failingFor == c.grace) {
				t.Errorf("%s, for %s: got %v", name, failingFor, err)
			}
		}
		api.Close()
	}
}
