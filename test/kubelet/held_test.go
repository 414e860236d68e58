//go:build linux && node

package kubelet

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/site"
)

// preparedPath is what `kubelet attach` waits for.
const preparedPath = "/metarelay/prepared"

func TestNodeHoldsWhatADNSThatHasNeverAskedWillRead(t *testing.T) {
	n := newNode(t)
	s := n.Site
	const system = "/api/v1/namespaces/kube-system/"
	s.Create(system+"serviceaccounts", `{"metadata":{"name":"coredns"}}`)
	s.Allow("system:serviceaccount:kube-system:coredns", true, site.Rule(",discovery.k8s.io", "services,namespaces,endpointslices", "list,watch"))
	uid := s.Create(system+"pods", `{"metadata":{"name":"dns"},"spec":{"nodeName":%q,"serviceAccountName":"coredns",
		"containers":[{"name":"c","image":"i"}],"volumes":[%s]}}`, n.Name, tokenVolume).Get("metadata.uid").Str
	request := fmt.Sprintf(`{"spec":{"boundObjectRef":{"kind":"Pod","apiVersion":"v1","name":"dns","uid":%q}}}`, uid)
	s.Patch(system+"pods/dns/status", `{"status":{"containerStatuses":[{"name":"c","containerID":"c://1","state":{"running":{}}}]}}`)
	s.Eventually("the edge to miss what DNS reads", func() error {
		answer := n.kubelet.Get(t.Context(), preparedPath)
		return site.Expect(strings.Contains(answer.Get("message").Str, "kube-system/dns"), "got %s", answer)
	})
	s.Eventually("a token", func() error {
		return n.kubelet.Do(t.Context(), http.MethodPost, system+"serviceaccounts/coredns/token", request).Err()
	})
	s.AwaitCode(n.kubelet, preparedPath, http.StatusOK)
	n.powerCut()
	dns := n.API.As(s.Do(n.kubelet, http.MethodPost, system+"serviceaccounts/coredns/token", request).Get("status.token").Str)
	for _, uri := range []string{"/api/v1/services", "/api/v1/namespaces", "/apis/discovery.k8s.io/v1/endpointslices"} {
		s.Get(dns, uri)
	}
}

// The kubelet reads what a container's variables name only when that starts, which may have been months ago.
func TestNodeRemembersThatAnOptionalSecretOrConfigMapIsAbsent(t *testing.T) {
	n := newNode(t, "--resync-period=200ms", "--view-idle-time=50ms")
	s := n.Site
	n.pod("till", "", `"initContainers":[{"name":"i","image":"i","envFrom":[{"secretRef":{"name":"s","optional":true}},{"configMapRef":{"name":"c","optional":true}}]}],`)
	absent := []string{s.Path("secrets?fieldSelector=metadata.name%3Ds"), s.Path("configmaps?fieldSelector=metadata.name%3Dc")}
	for _, uri := range absent {
		s.AwaitCode(n.kubelet, uri, http.StatusOK)
	}
	// No pod needs these. Each is read later, and forgotten, so the others have had their time.
	for i := range 2 {
		unneeded := fmt.Sprint("/apis/storage.k8s.io/v1/csidrivers?fieldSelector=metadata.name%3Dnone", i)
		s.Get(n.kubelet, unneeded)
		s.Until("an empty view to be forgotten", func() bool { return !s.View(n.Edge, unneeded).Exists() })
	}

	n.powerCut()
	for _, uri := range absent {
		s.Get(n.kubelet, uri)
	}

	s.Mend(n.Edge)
	s.Delete(s.Path("pods/till"))
	for _, uri := range absent {
		s.Until("the pin to end with the pod", func() bool { return !s.View(n.Edge, uri).Get("pinned").Bool() })
	}
}

// A kubelet that runs on does not read these again.
func TestNodeThatHasLostItsDatabaseHoldsAgainWhatIsReadOnlyAtAStart(t *testing.T) {
	n := newNode(t)
	s := n.Site
	const csiNodes = "/apis/storage.k8s.io/v1/csinodes"
	s.Create(csiNodes, `{"metadata":{"name":%q},"spec":{"drivers":[]}}`, n.Name)
	s.Account("till")
	n.withVolumes()
	s.Secret("key")
	n.pod("second", "", `"imagePullSecrets":[{"name":"absent"}],"initContainers":[{"name":"i","image":"i","envFrom":[{"secretRef":{"name":"key"}}]}],`)

	n.Kill()
	files, err := filepath.Glob(filepath.Join(n.DataDir, "metarelay.db*"))
	s.Must(err)
	for _, file := range files {
		s.Must(os.Remove(file))
	}
	s.Start(n.Process)
	s.AwaitCode(n.kubelet, preparedPath, http.StatusOK)

	n.powerCut()
	for _, uri := range []string{s.Path("persistentvolumeclaims/p"), "/api/v1/persistentvolumes/" + s.Namespace, csiNodes + "/" + n.Name} {
		s.Get(n.kubelet, uri)
	}
	const named = "?fieldSelector=metadata.name%3D"
	s.ExpectNames(n.kubelet, s.Path("secrets"+named+"absent"), "")
	s.ExpectNames(n.kubelet, s.Path("configmaps"+named+"c"), "c")
	s.ExpectEvents(s.Watch(n.kubelet, s.Path("secrets"+named+"key")), "ADDED key")
}

func TestKubeletsLeaseIsNotKeptOnTheNodesDisk(t *testing.T) {
	n := newNode(t)
	s := n.Site
	const leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
	s.Do(n.kubelet, http.MethodPost, leases, fmt.Sprintf(`{"metadata":{"name":%q}}`, n.Name))
	s.Get(n.kubelet, leases+"/"+n.Name)
	s.AwaitCode(n.kubelet, preparedPath, http.StatusOK)
	const commits, renewals = "metarelay_edge_store_commits_total", 40
	before := s.Metric(n.Admin, commits)
	for i := range renewals {
		lease := s.Get(n.kubelet, leases+"/"+n.Name)
		s.Do(n.kubelet, http.MethodPut, leases+"/"+n.Name,
			fmt.Sprintf(`{"metadata":{"name":%q,"resourceVersion":%q},"spec":{"leaseTransitions":%d}}`, n.Name, lease.Get("metadata.resourceVersion").Str, i))
	}
	if made := s.Metric(n.Admin, commits) - before; made > renewals/2 {
		t.Errorf("%d renewals have made %v commits", renewals, made)
	}
}

func TestKubeletsRightsOutlastTheCloudsCA(t *testing.T) {
	s := newSite(t)
	cloud, tokenFile := s.Cloud(), filepath.Join(s.Dir, "token")
	giveToken := func() {
		s.Must(os.WriteFile(tokenFile, []byte(s.Command(cloud, "token", "create", "--node="+s.NodeName("shop"))), 0o600))
	}
	giveToken()
	n := startNode(s, cloud, "shop", "--token-file="+tokenFile)
	s.Account("till")
	n.withVolumes()
	claim := s.Path("persistentvolumeclaims/p")
	s.AwaitCode(n.kubelet, claim, http.StatusOK)

	s.Delete("/api/v1/namespaces/" + s.SystemNamespace() + "/secrets/metarelay-ca")
	giveToken()
	s.AwaitLog(n.Edge, "A caller has lost a right")
	// Nobody reads the claim, so only its view's size shows that the change has come.
	view := s.Path("persistentvolumeclaims?fieldSelector=metadata.name=p")
	size := s.View(n.Edge, view).Get("bytes").Int()
	changed := s.Patch(claim, `{"metadata":{"annotations":{"a":%q}}}`, rand.Text()).Version()
	s.Until("the claim to be followed again", func() bool { return s.View(n.Edge, view).Get("bytes").Int() > size })
	n.powerCut()
	if got := s.Get(n.kubelet, claim).Version(); got != changed {
		t.Errorf("the claim has version %v, want %v", got, changed)
	}
}
