//go:build kubeedge

package kubeedge

import (
	"embed"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// The images that the page names, and the pods' own.
const (
	stockImage  = "docker.io/kubeedge/cloudcore:v1.23.0"
	ourImage    = "registry.example.com/metarelay-cloudcore:v1"
	readerImage = "metarelay.test/reader:1"
)

//go:embed testdata
var templates embed.FS

// fleet is a cluster with KubeEdge's chart, and with stock edgecores behind NAT.
type fleet struct {
	*realnode.Cluster
	// desk is the operator's working directory.
	desk string
}

func startFleet(sandbox *realnode.Sandbox) *fleet {
	// An edgecore waits 30 s before it connects again, so pods need the time that a real cluster gives them.
	patient := []string{"--default-unreachable-toleration-seconds=300", "--default-not-ready-toleration-seconds=300"}
	c := sandbox.StartCluster(realnode.Options{Spares: []string{"north", "south"}, APIServerFlags: patient, Images: []realnode.ProgramImage{
		{Name: stockImage, Programs: []string{built("cloudcore")}},
		{Name: ourImage, Programs: []string{ours, built("metarelay-cloud")}},
		{Name: readerImage, Programs: []string{built("reader")}},
	}})
	f := &fleet{Cluster: c, desk: c.T.TempDir()}
	f.Must(os.Symlink(filepath.Join(tools.Root(), "deploy"), filepath.Join(f.desk, "deploy")))
	// KubeEdge's own instructions keep kube-proxy off its nodes.
	f.Patch("/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy", `{"spec":{"template":{"spec":{"nodeSelector":{"kubernetes.io/hostname":%q}}}}}`, c.CloudNode.Name)
	f.Must(c.CloudNode.WriteFile("etc/localtime", nil, 0o644))
	f.Must(f.HelmIn("kubeedge", "install", "cloudcore", theirSource("manifests/charts/cloudcore"), "--create-namespace",
		"--set=cloudCore.modules.cloudHub.advertiseAddress={"+c.CloudNode.Address.String()+"},cloudCore.modules.dynamicController.enable=true",
		"--set=iptablesManager.enable=false,mosquitto.enable=false"))
	var token []byte
	f.Await("KubeEdge's token", func() (err error) {
		secret := f.Site.Cluster.Get(f.T.Context(), "/api/v1/namespaces/kubeedge/secrets/tokensecret")
		token, err = base64.StdEncoding.DecodeString(secret.Get("data.tokendata").Str)
		return errors.Join(secret.Err(), err)
	})
	f.Each(f.Spares, func(n *realnode.Node) error { return f.startEdgecore(n, string(token)) })
	for _, n := range f.Spares {
		f.AwaitReady(n)
	}
	return f
}

// startEdgecore does what `keadm join` does, which would pull an image for it.
func (f *fleet) startEdgecore(n *realnode.Node, token string) error {
	settings, err := realnode.Render(templates, "testdata/edgecore.yaml", map[string]string{"Token": token, "Cloud": f.CloudNode.Address.String(), "Pause": realnode.Image})
	if err := errors.Join(err, n.WriteFile("etc/kubeedge/config/edgecore.yaml", []byte(settings), 0o600),
		copyTo(n, "local/bin", built("edgecore"), built("keadm")), copyTo(n, "etc/systemd/system", theirSource("build/tools/edgecore.service"))); err != nil {
		return err
	}
	_, err = n.Shell(f.T.Context(), "systemctl start containerd; systemctl daemon-reload; systemctl enable --now edgecore")
	return err
}

func copyTo(n *realnode.Node, dir string, files ...string) (err error) {
	for _, file := range files {
		content, readErr := os.ReadFile(file)
		info, statErr := os.Stat(file)
		if readErr != nil || statErr != nil {
			return errors.Join(readErr, statErr)
		}
		err = errors.Join(err, n.WriteFile(filepath.Join(dir, filepath.Base(file)), content, info.Mode()))
	}
	return err
}

func (f *fleet) within(t *testing.T) *fleet { return &fleet{f.For(t), f.desk} }

// atDesk runs the page's block that has some text, as the operator, and returns what it prints.
func (f *fleet) atDesk(text string) string {
	f.T.Helper()
	path := os.Getenv("PATH")
	for _, tool := range []string{"kubectl", "helm"} {
		program, err := tools.Find(f.T.Context(), tool, f.T.Logf)
		f.Must(err)
		path = filepath.Dir(program) + ":" + path
	}
	block := documented(f.Site, "sh", text)
	cmd := exec.CommandContext(f.T.Context(), "timeout", fmt.Sprint(realnode.Patience.Seconds()), "sh", "-ec", block)
	cmd.Dir, cmd.Env = f.desk, append(os.Environ(), "PATH="+path, "HOME="+f.desk, "KUBECONFIG="+f.Plane.Kubeconfig, "KUBEEDGE_CHART="+theirSource("manifests/charts/cloudcore"))
	output, err := cmd.CombinedOutput()
	if err != nil {
		f.T.Fatalf("%s\n%v\n%s", block, err, output)
	}
	return string(output)
}

// onNodes runs the page's block that has some text on every node, and returns what the first prints.
func (f *fleet) onNodes(text string) (output string) {
	f.T.Helper()
	block := documented(f.Site, "sh", text)
	f.Each(f.Spares, func(n *realnode.Node) error {
		printed, err := n.Shell(f.T.Context(), block)
		if n == f.Spares[0] {
			output = printed
		}
		return err
	})
	return output
}

// reports are the lines of the newest container of the reader on a node, which can be read during an outage.
func reports(n *realnode.Node) (file string, lines []string) {
	files, _ := filepath.Glob(n.Path("var/log/pods/*_reader-*/main/*.log")) // the pattern is valid
	if len(files) == 0 {
		return "", nil
	}
	file = slices.Max(files)
	text, _ := os.ReadFile(file) // then it has none yet
	for line := range strings.Lines(string(text)) {
		if _, report, is := strings.Cut(line, "report: "); is {
			lines = append(lines, strings.TrimSpace(report))
		}
	}
	return file, lines
}

// awaitReport waits for a report whose requests began after this call, and returns the container's log file.
func (f *fleet) awaitReport(n *realnode.Node, want string) (file string) {
	f.T.Helper()
	first, old := reports(n)
	f.Await("the reader on "+n.Name+" to say "+want, func() error {
		var lines []string
		if file, lines = reports(n); file == first {
			lines = lines[min(len(old)+1, len(lines)):]
		}
		return site.Expect(len(lines) > 0 && lines[len(lines)-1] == want, "it says %q", lines[max(len(lines)-1, 0):])
	})
	return file
}
