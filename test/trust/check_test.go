package trust

import (
	"net/http"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestEdgesCheckFindsEachMistakeAndDisturbsNothing(t *testing.T) {
	f := newFleet(t)
	edge := f.newEdge(f.kubeletFile("a", nextMonth), "--disk-budget=1Mi")
	const notRunning = "edge failed no metarelay-edge answers"
	f.ExpectCheck(edge.Process, nil, "address ok", "clock ok", "identity ok will let the node join", "disk ok", notRunning)
	if listed := f.Command(f.cloud, "node", "list"); strings.Contains(listed, f.Namespace) {
		t.Errorf("the check has joined:\n%s", listed)
	}
	for flag, finding := range map[string]string{
		"--cloud=" + process.FreeAddress():                         "address failed connection refused",
		"--cloud=" + strings.TrimPrefix(f.Cluster.URL, "https://"): "address failed not the cloud",
		"--node-name=other":                                        "identity failed the certificate is for node",
		"--data-dir=" + f.caFile + "/data":                         "disk failed cannot write",
		"--listen=" + f.cloud.Address:                              "ports failed is taken",
	} {
		f.ExpectCheck(edge.Process, []string{flag}, finding, notRunning)
	}
	f.ExpectCheck(edge.Process, []string{"--cloud-ca-pin=short"}, "settings failed --cloud-ca-pin")
	f.ExpectCheck(edge.Process, []string{"--join-cert-file=/nowhere"}, "identity failed /nowhere")

	f.expectJoin(edge, "a")
	const selfSigned = "certificate warning self-signed"
	f.ExpectCheck(edge.Process, nil, "identity ok the cloud admits it", "edge ok", "link ok", "rights ok", selfSigned)
	if log := edge.Output(); strings.Count(log, "Connected to the cloud") != 1 || strings.Contains(log, nameInUse) {
		t.Errorf("the check has disturbed the link:\n%s", log)
	}
	f.ExpectCheck(edge.Process, []string{"--data-dir=" + t.TempDir()}, "edge failed it runs with --data-dir")
	f.ExpectCheck(edge.Process, []string{"--listen=" + f.cloud.Address}, "edge failed it runs with --listen", "certificate skipped")
	f.ExpectCheck(edge.Process, []string{"--cloud-ca-pin=" + strings.Repeat("0", 64)}, "edge failed it runs with --cloud-ca-pin", "join warning not the one that --cloud-ca-pin names")
	f.ExpectCheck(edge.Process, []string{"--join-cert-file=/nowhere"}, "edge failed it runs with --join-cert-file", "join warning /nowhere")

	f.Command(f.cloud, "node", "revoke", f.NodeName("a"))
	expectKeptOut(f.Site, edge)
	f.ExpectCheck(edge.Process, nil, "identity failed revoked", "link failed revoked", selfSigned)
	if problem := f.Get(edge.Admin, "/status").Get("link.problem").Str; strings.Count(problem, "revoked") != 1 {
		t.Errorf("the cause should be said once: %s", problem)
	}
}

func TestEdgesCheckKnowsADisplacedNodeAndAnUnableCloud(t *testing.T) {
	f := newFleet(t)
	file := f.kubeletFile("a", nextMonth)
	first, second := f.newEdge(file, "--disk-budget=1Mi"), f.newEdge(file, "--disk-budget=1Mi")
	f.expectJoin(first, "a")
	first.Kill()
	f.expectJoin(second, "a")
	second.Kill()
	f.ExpectCheck(first.Process, nil, "identity failed another key has joined", "edge failed")

	account := f.Account("cloud")
	f.Allow(account.User, true, site.Rule("", "secrets", site.ReadAll))
	f.AwaitCode(f.Cluster.As(account.Token), f.Path("secrets"), http.StatusOK)
	unable := f.NewCloud(f.Kubeconfig("cloud", f.Cluster.As(account.Token)))
	f.Must(unable.Launch())
	awaitReadiness(f.Site, unable, http.StatusServiceUnavailable, "may not create tokenreviews")
	second.Link.Retarget(unable.Address)
	f.ExpectCheck(second.Process, nil, "identity ok", "join warning give it --join-ca-file", "rights failed may not create tokenreviews", "edge failed")
}
