//go:build packaging

package packaging

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestCloudsCheckFindsEachMistake(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	cloud := s.NewCloud("", "--controllers=*,-serving-certificates")
	s.ExpectCheck(cloud.Process, nil, "apiserver ok", "clock ok", "identity ok", "rights ok", "replicas failed", "ca failed no metarelay-cloud has run", "certificate skipped")
	s.Start(cloud.Process)
	signing := []string{"--controllers=serving-certificates,node-status", "--wait=1m"}
	signed := &process.Process{Path: cloud.Path, Args: slices.DeleteFunc(slices.Clone(cloud.Args), func(arg string) bool { return strings.HasPrefix(arg, "--controllers") })}
	s.ExpectCheck(signed, signing, "replicas ok", "ca ok", "address ok", "join ok", "certificate failed has not signed")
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
		s.ExpectCheck(cloud.Process, []string{flag}, findings...)
	}
}
