package trust

import (
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/site"
)

// expectCheck runs a program's check with that program's own flags, and more. Each wanted finding is "CHECK VERDICT" and then a part of
// its detail. The check must have no other failure or warning, and exit accordingly.
func expectCheck(s *site.Site, p *process.Process, flags []string, want ...string) {
	s.T.Helper()
	output, err := exec.CommandContext(s.T.Context(), p.Path, slices.Concat([]string{"check", "-o=json"}, p.Args, flags)...).Output()
	failed := false
	var met []string
	for _, finding := range gjson.GetBytes(output, "findings").Array() {
		verdict := finding.Get("verdict").Str
		at := slices.IndexFunc(want, func(wanted string) bool {
			words := strings.SplitN(wanted+" ", " ", 3)
			return words[0] == finding.Get("check").Str && words[1] == verdict && strings.Contains(finding.Get("detail").Str, strings.TrimSpace(words[2]))
		})
		if at >= 0 {
			met = append(met, want[at])
		}
		failed = failed || verdict == "failed"
		if bad := verdict == "failed" || verdict == "warning"; bad && (at < 0 || finding.Get("remedy").Str == "") {
			s.T.Errorf("unexpected, or without a remedy: %s", finding)
		}
	}
	if unmet := slices.DeleteFunc(want, func(wanted string) bool { return slices.Contains(met, wanted) }); len(unmet) > 0 || failed != (err != nil) {
		s.T.Errorf("the check ends with %v, and lacks %q:\n%s", err, unmet, output)
	}
}

func TestEdgesCheckFindsEachMistakeAndDisturbsNothing(t *testing.T) {
	f := newFleet(t)
	edge := f.newEdge(f.kubeletFile("a", nextMonth), "--disk-budget=1Mi")
	const notRunning = "edge failed no metarelay-edge answers"
	expectCheck(f.Site, edge.Process, nil, "address ok", "clock ok", "identity ok will let the node join", "disk ok", notRunning)
	if listed := f.Command(f.cloud, "node", "list"); strings.Contains(listed, f.Namespace) {
		t.Errorf("the check has joined:\n%s", listed)
	}
	for flag, finding := range map[string]string{
		"--cloud=" + process.FreeAddress():                         "address failed connection refused",
		"--cloud=" + strings.TrimPrefix(f.Cluster.URL, "https://"): "address failed not the cloud",
		"--node-name=other":                                        "identity failed the certificate is for node",
		"--data-dir=" + f.caFile + "/data":                         "disk failed cannot write",
		"--listen=" + f.cloud.Address:                              "ports failed another program",
	} {
		expectCheck(f.Site, edge.Process, []string{flag}, finding, notRunning)
	}
	expectCheck(f.Site, edge.Process, []string{"--cloud-ca-pin=short"}, "settings failed --cloud-ca-pin")
	expectCheck(f.Site, edge.Process, []string{"--join-cert-file=/nowhere"}, "identity failed /nowhere")

	f.expectJoin(edge, "a")
	const selfSigned = "certificate warning self-signed"
	expectCheck(f.Site, edge.Process, nil, "identity ok the cloud admits it", "edge ok", "link ok", "rights ok", selfSigned)
	if log := edge.Output(); strings.Count(log, "Connected to the cloud") != 1 || strings.Contains(log, nameInUse) {
		t.Errorf("the check has disturbed the link:\n%s", log)
	}
	f.Command(f.cloud, "node", "revoke", f.NodeName("a"))
	expectKeptOut(f.Site, edge)
	expectCheck(f.Site, edge.Process, nil, "identity failed revoked", "link failed revoked", selfSigned)
}

func TestEdgesCheckKnowsADisplacedNodeAndAnUnableCloud(t *testing.T) {
	f := newFleet(t)
	file := f.kubeletFile("a", nextMonth)
	first, second := f.newEdge(file, "--disk-budget=1Mi"), f.newEdge(file, "--disk-budget=1Mi")
	f.expectJoin(first, "a")
	first.Kill()
	f.expectJoin(second, "a")
	second.Kill()
	expectCheck(f.Site, first.Process, nil, "identity failed another key has joined", "edge failed")

	account := f.Account("cloud")
	f.Allow(account.User, true, site.Rule("", "secrets", site.ReadAll))
	f.AwaitCode(f.Cluster.As(account.Token), f.Path("secrets"), http.StatusOK)
	unable := f.NewCloud(f.Kubeconfig("cloud", f.Cluster.As(account.Token)))
	f.Must(unable.Launch())
	awaitReadiness(f.Site, unable, http.StatusServiceUnavailable, "may not create tokenreviews")
	second.Link.Retarget(unable.Address)
	expectCheck(f.Site, second.Process, nil, "identity ok", "rights failed may not create tokenreviews", "edge failed")
}

func TestCloudsCheckFindsEachMistake(t *testing.T) {
	s := newCluster(t)
	cloud := s.NewCloud("", "--controllers=*,-serving-certificates")
	expectCheck(s, cloud.Process, nil, "apiserver ok", "clock ok", "identity ok", "rights ok", "replicas failed", "ca failed no metarelay-cloud has run", "certificate skipped")
	s.Start(cloud.Process)
	signing := []string{"--controllers=serving-certificates,node-status", "--wait=1m"}
	signed := &process.Process{Path: cloud.Path, Args: slices.DeleteFunc(slices.Clone(cloud.Args), func(arg string) bool { return strings.HasPrefix(arg, "--controllers") })}
	expectCheck(s, signed, signing, "replicas ok", "ca ok", "address ok", "join ok", "certificate failed has not signed")
	s.ControllerManager("csrsigning")
	s.Until("the signer", func() bool {
		return exec.CommandContext(t.Context(), cloud.Path, append([]string{"check"}, signed.Args...)...).Run() == nil
	})
	if left := site.Names(s.Get(s.Cluster, "/apis/certificates.k8s.io/v1/certificatesigningrequests")); left != "" {
		t.Errorf("the check has left the requests %s", left)
	}

	s.Account("bare")
	notPEM := s.Dir + "/ca.der"
	s.Must(os.WriteFile(notPEM, []byte{0x30, 0x82}, 0o600))
	for flag, findings := range map[string][]string{
		"--address=" + process.FreeAddress():                           {"address failed connection refused"},
		"--listen=" + process.FreeAddress():                            {"address warning no relay answers"},
		"--join-ca-file=" + notPEM:                                     {"settings failed must have PEM"},
		"--kubeconfig=/nowhere":                                        {"apiserver failed /nowhere"},
		"--kubeconfig=" + s.Kubeconfig("wrong", s.Cluster.As("wrong")): {"identity failed Unauthorized"},
		"--service-account=" + s.Namespace + "/absent":                 {"identity failed not found"},
		"--service-account=" + s.Namespace + "/bare":                   {"rights failed create tokenreviews", "rights failed get secrets", "rights warning", "ca failed forbidden"},
	} {
		expectCheck(s, cloud.Process, []string{flag}, findings...)
	}
}
