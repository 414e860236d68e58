//go:build kubeedge

package kubeedge

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

const groupLabel = `{"metadata":{"labels":{"apps.kubeedge.io/belonging-to":%q}}}`

// Each step needs the ones before it.
func TestFleetMovesOverAndBack(t *testing.T) {
	t.Parallel()
	realnode.Run(t, func(sandbox *realnode.Sandbox) {
		f := startFleet(sandbox)
		f.StartPod(f.Spares[0], "elder", "sleep 100000")
		for _, step := range []struct {
			name string
			take func(*fleet)
		}{
			{"cloud", (*fleet).moveCloud}, {"nodes", (*fleet).moveNodes}, {"groups", (*fleet).readByGroups}, {"edgemesh", (*fleet).serveEdgeMesh},
			{"outage", (*fleet).readThroughAnOutage}, {"check", (*fleet).checkMistakes}, {"back", (*fleet).goBack},
		} {
			if !t.Run(step.name, func(t *testing.T) { step.take(f.within(t)) }) {
				return
			}
		}
	})
}

// expectAllWell takes the output of a check.
func (f *fleet) expectAllWell(output string, checks ...string) {
	f.T.Helper()
	words := strings.Join(strings.Fields(output), " ")
	for _, check := range checks {
		if !strings.Contains(words, "ok "+check+" ") || strings.Contains(words, "To mend it") {
			f.T.Fatalf("%s or another check is not well:\n%s", check, output)
		}
	}
	f.T.Log("\n" + output)
}

func (f *fleet) moveCloud() {
	f.atDesk("cloudCore.image.tag=v1 ")
	f.expectAllWell(f.atDesk("relay-on.yaml"), "clock", "identity", "rights", "ca", "replicas", "address", "certificate", "join", "cloudcore")
	// The patch must outlast an upgrade of KubeEdge's chart.
	f.atDesk("cloudCore.image.tag=v1 ")
	f.Patch("/api/v1/namespaces/kubeedge/services/metarelay-cloud/status", `{"status":{"loadBalancer":{"ingress":[{"ip":%q}]}}}`, realnode.CloudAddress)
	f.atDesk("cat > edge.yaml")
}

// install returns what the first node's check prints.
func (f *fleet) install() string {
	deploy := filepath.Join(tools.Root(), "deploy")
	for _, n := range f.Spares {
		f.Must(copyTo(n, "root", filepath.Join(f.desk, "edge.yaml"), built("metarelay-edge"), deploy+"/metarelay-edge.service", deploy+"/kubeedge/edgecore-metarelay.conf"))
		f.Must(os.Rename(n.Path("root/metarelay-edge"), n.Path("root/metarelay-edge-linux-arm64")))
	}
	return f.onNodes("systemctl enable metarelay-edge")
}

func (f *fleet) moveNodes() {
	f.expectAllWell(f.install(), "address", "clock", "identity", "link", "disk", "certificate", "rights", "keadm", "edgecore")
	for _, secret := range f.Get(f.Site.Cluster, "/api/v1/namespaces/metarelay-system/secrets").Get("items.#.type").Array() {
		if secret.Str == "metarelay.io/join-token" {
			f.T.Error("there is a join token")
		}
	}
	f.awaitKeadm()
}

// awaitKeadm also shows that the pod from before the move has run on.
func (f *fleet) awaitKeadm() {
	f.T.Helper()
	f.Await("keadm ctl", func() error {
		output, err := f.Spares[0].Shell(f.T.Context(), "keadm ctl get pod --namespace="+f.Namespace)
		return site.Expect(err == nil && strings.Contains(strings.Join(strings.Fields(output), " "), "elder 1/1 Running 0 "), "it says %v: %s", err, output)
	})
}

// report is what the reader says of so many ConfigMaps, and of endpoints on some nodes.
func report(configMaps int, nodes ...string) string {
	return fmt.Sprintf("watched=%d listed=%[1]d endpoints=%v", configMaps, nodes)
}

func (f *fleet) readByGroups() {
	north, south := f.Spares[0], f.Spares[1]
	for _, n := range f.Spares {
		f.Patch(site.NodePath(n.Name), groupLabel, n.Name)
	}
	workload, err := realnode.Render(templates, "testdata/workload.yaml", readerImage)
	f.Must(err)
	f.Apply(workload)
	f.AwaitRollout(f.Namespace, "daemonset/reader")
	f.ConfigMap("online")
	// The other ConfigMap is the cluster's CA.
	f.awaitReport(north, report(2, "north"))
	f.awaitReport(south, report(2, "south"))

	f.Patch(site.NodePath(south.Name), groupLabel, north.Name)
	f.awaitReport(north, report(2, "north", "south"))
	f.Patch(site.NodePath(south.Name), groupLabel, south.Name)
	f.awaitReport(north, report(2, "north"))
}

// meshReads are those of EdgeMesh's agent.
var meshReads = []string{"/api/v1/pods", "/api/v1/services", "/api/v1/endpoints", "/api/v1/namespaces", "/apis/networking.istio.io/v1alpha3/destinationrules"}

func (f *fleet) mesh() api.Client { return f.Spares[0].Client(api.New("http://127.0.0.1:10550", "")) }

func (f *fleet) serveEdgeMesh() {
	f.Create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", `{"metadata":{"name":"destinationrules.networking.istio.io"},"spec":{"group":"networking.istio.io",
		"scope":"Namespaced","names":{"plural":"destinationrules","kind":"DestinationRule"},
		"versions":[{"name":"v1alpha3","served":true,"storage":true,"schema":{"openAPIV3Schema":{"type":"object"}}}]}}`)
	// A fleet's tools repeat steps.
	for range 2 {
		f.atDesk("kubectl apply -f deploy/kubeedge/edgemesh-rights.yaml")
		f.expectAllWell(f.install(), "certificate", "rights", "keadm", "edgecore")
	}
	for _, uri := range meshReads {
		f.AwaitCode(f.mesh(), uri, http.StatusOK)
		f.Watch(f.mesh(), uri)
	}
	if nodes := f.Get(f.mesh(), f.Path("endpoints/reader")).Get("subsets.0.addresses.#.nodeName").Raw; nodes != `["north"]` {
		f.T.Errorf("EdgeMesh sees endpoints on %s", nodes)
	}
	f.ExpectStatus(f.mesh().Get(f.T.Context(), "/api/v1/secrets"), http.StatusForbidden)
	f.awaitKeadm()
}

func (f *fleet) readThroughAnOutage() {
	north, south := f.Spares[0], f.Spares[1]
	container := f.awaitReport(north, report(2, "north"))
	// The cluster would otherwise take the silent node's pods for unready.
	f.Patch(f.Path("services/reader"), `{"spec":{"publishNotReadyAddresses":true}}`)
	f.Must(north.Cut(f.T.Context()))
	f.ConfigMap("offline")
	f.awaitReport(south, report(3, "south"))
	f.AwaitLink(north, false)
	f.awaitReport(north, report(2, "north"))

	f.Shell(north, "systemctl restart metarelay-edge")
	f.awaitReport(north, report(2, "north"))
	for _, uri := range meshReads {
		f.Get(f.mesh(), uri)
	}
	f.Must(north.Mend(f.T.Context()))
	if now := f.awaitReport(north, report(3, "north")); now != container {
		f.T.Errorf("the container of %s has been replaced by that of %s", container, now)
	}

	f.Must(south.Cut(f.T.Context()))
	f.Must(south.CutPower())
	f.ConfigMap("dark")
	f.Must(south.Boot(f.T.Context()))
	f.awaitReport(south, report(3, "south"))
	f.Must(south.Mend(f.T.Context()))
	f.awaitReport(south, report(4, "south"))
}

func (f *fleet) checkMistakes() {
	north := f.Spares[0]
	const dropIn = "/etc/systemd/system/edgecore.service.d/metarelay.conf"
	output, err := north.Shell(f.T.Context(), "sed -i s/10551/10559/ "+dropIn+"; systemctl daemon-reload; systemctl restart edgecore; metarelay-edge check")
	if err == nil || !strings.Contains(output, `"169.254.20.51:10559", not 169.254.20.51:10551`) {
		f.T.Errorf("the check of an edgecore that leads pods astray gives %v:\n%s", err, output)
	}
}

func (f *fleet) goBack() {
	f.onNodes("systemctl disable --now metarelay-edge")
	f.atDesk("relay-off.yaml")
	pod := f.Get(f.Site.Cluster, "/apis/apps/v1/namespaces/kubeedge/deployments/cloudcore").Get("spec.template.spec").Raw
	if strings.Contains(pod, "metarelay") {
		f.T.Errorf("CloudCore's pod still has %s", pod)
	}
	f.awaitKeadm()
	f.AwaitCode(f.mesh(), "/api/v1/services", http.StatusOK)
	f.StartPod(f.Spares[0], "younger", `[ -z "$KUBERNETES_SERVICE_HOST" ] && sleep 100000`)
}
