package e2e

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// kubectl runs the real one against one server, with an empty discovery cache each time.
type kubectl struct {
	s                *site.Site
	path, kubeconfig string
}

func newKubectl(s *site.Site, name string, c api.Client) kubectl {
	path, err := tools.Find(s.T.Context(), "kubectl", s.T.Logf)
	s.Must(err)
	return kubectl{s, path, s.Kubeconfig(name, c)}
}

func (k kubectl) command(args ...string) *exec.Cmd {
	return exec.CommandContext(k.s.T.Context(), k.path, append([]string{"--kubeconfig=" + k.kubeconfig, "--cache-dir=" + k.s.T.TempDir(), "-n", k.s.Namespace}, args...)...)
}

func (k kubectl) try(args ...string) (string, error) {
	output, err := k.command(args...).CombinedOutput()
	return string(output), err
}

var ages = regexp.MustCompile(`\b\d+[smh](\d+s)?\b| +|Warning: metarelay.*\n`)

// tidy drops what depends on the moment, and the widths of columns with it.
func tidy(output string) string {
	return ages.ReplaceAllStringFunc(output, func(found string) string { return map[byte]string{' ': " "}[found[0]] })
}

func (k kubectl) run(line string) string {
	k.s.T.Helper()
	output, err := k.try(strings.Fields(line)...)
	if err != nil {
		k.s.T.Fatalf("kubectl %s: %v: %s", line, err, output)
	}
	return tidy(output)
}

func (k kubectl) start(name, line string) *process.Process {
	cmd := k.command(strings.Fields(line)...)
	p := &process.Process{Path: cmd.Path, Args: cmd.Args[1:], Log: filepath.Join(k.s.Dir, name+".log")}
	k.s.Watchover(p)
	k.s.Must(p.Launch())
	return p
}

func TestKubectlCannotTellTheEdgeFromTheApiserver(t *testing.T) {
	s := newCluster(t)
	crd, _ := fixture(s)
	edge := s.Edge(s.Cloud(), "edge")
	direct, local := newKubectl(s, "direct", s.Cluster), newKubectl(s, "edge", edge.API)
	alsoOffline := []string{
		"get pods,nodes,services,deployments", "get pod busy", "get mice -o wide", "get configmap z -o yaml", "get mice -l !x --field-selector spec.legs=4 -o json",
		"describe pod busy", "explain mice.spec", "explain pods.spec.nodeName", "api-resources", "version", "wait --for=jsonpath={.data.value}=first configmap/a",
		"auth can-i list pods", "auth can-i list nodes", "auth can-i get /version", "auth whoami",
	}
	for _, line := range append([]string{"get pods,nodes,services,deployments,configmaps -o wide"}, alsoOffline...) {
		if got, want := local.run(line), direct.run(line); got != want {
			t.Errorf("kubectl %s printed\n%s\nwant\n%s", line, got, want)
		}
	}
	manifest := filepath.Join(s.Dir, "mouse.json")
	s.Must(os.WriteFile(manifest, []byte(crd.Object("applied", `"color":"red"`)), 0o600))
	for _, step := range [][2]string{
		{"apply -f " + manifest, "created"}, {"apply -f " + manifest, "unchanged"}, {"get mice applied", "red"}, {"delete -f " + manifest, "deleted"},
	} {
		if got := local.run(step[0]); !strings.Contains(got, step[1]) {
			t.Errorf("kubectl %s printed %q", step[0], got)
		}
	}
	watching, reference := local.start("watching", "get pods -w -o wide"), direct.start("reference", "get pods -w -o wide")
	waiting := local.start("waiting", "wait --for=delete --timeout=10m configmap/a-b")
	awaitSameOutput := func(last string) {
		s.Eventually("kubectl get -w", func() error {
			got, want := tidy(watching.Output()), tidy(reference.Output())
			return site.Expect(got == want && strings.Contains(got, last), "it printed\n%s\nwant\n%s", got, want)
		})
	}
	awaitSameOutput("idle")
	s.AwaitMetric(edge.Admin, 2, "metarelay_edge_watchers")
	s.Patch(s.Path("pods/idle/status"), `{"status":{"reason":"Before"}}`)
	awaitSameOutput("Before")

	s.Cut(edge)
	for _, line := range alsoOffline {
		if got, want := local.run(line), direct.run(line); got != want {
			t.Errorf("offline, kubectl %s printed\n%s\nwant\n%s", line, got, want)
		}
	}
	if got := local.run("get configmaps a"); got != "NAME AGE\na \n" {
		t.Errorf("offline, a kind without columns printed %q", got)
	}
	if got := local.run("auth can-i --list"); !strings.Contains(got, "may be incomplete") || !strings.Contains(got, "\npods [] [] [get list watch]") {
		t.Errorf("offline, the list of rights is %s", got)
	}
	for _, line := range []string{"apply -f " + manifest, "delete configmap a", "auth can-i create pods"} {
		if said, err := local.try(strings.Fields(line)...); err == nil || !strings.Contains(said, "no link to the cloud") {
			t.Errorf("offline, kubectl %s said %q, %v", line, said, err)
		}
	}
	s.Patch(s.Path("pods/idle/status"), `{"status":{"reason":"During"}}`)
	s.Delete(s.Path("configmaps/a-b"))
	s.Mend(edge)
	awaitSameOutput("During")
	if code := waiting.Wait(site.Patience); code != 0 {
		t.Errorf("kubectl wait ended with %d", code)
	}
	local.run("apply -f " + manifest)
}

func TestOperatorReconcilesThroughAnOutage(t *testing.T) {
	operator := filepath.Join(compile(t, "test/operator", "."), "operator")
	s, _, edge := newRelay(t)
	crd := s.CRD("mice")
	p := &process.Process{Path: operator, Log: operator + ".log", Args: []string{"--kubeconfig=" + s.Kubeconfig("edge", edge.API), "--group=" + crd.Group, "--namespace=" + s.Namespace}}
	s.Watchover(p)
	s.Must(p.Launch())
	awaitStatus := func(name, color string) {
		s.Until("the status of "+name, func() bool { return s.Get(s.Cluster, crd.Path+"/"+name).Get("status.color").Str == color })
	}
	lease := "/apis/coordination.k8s.io/v1/namespaces/" + s.Namespace + "/leases/mice"
	s.Create(crd.Path, "%s", crd.Object("one", `"color":"grey"`))
	awaitStatus("one", "grey")

	s.Cut(edge)
	before := s.Get(s.Cluster, lease)
	s.Patch(crd.Path+"/one", `{"spec":{"color":"white"}}`)
	s.Create(crd.Path, "%s", crd.Object("two", `"color":"black"`))
	s.Until("the operator to feel the outage", func() bool { return strings.Contains(p.Output(), "no link to the cloud") })
	s.Mend(edge)
	awaitStatus("one", "white")
	awaitStatus("two", "black")
	s.Until("the lease to be renewed by the same holder", func() bool {
		now := s.Get(s.Cluster, lease)
		return now.Version() > before.Version() && now.Get("spec.holderIdentity").Str == before.Get("spec.holderIdentity").Str
	})
}

func TestControllerManagerWorksThroughAnOutage(t *testing.T) {
	s := newCluster(t)
	edge := s.Edge(s.Cloud(), "edge")
	manager, err := s.Plane.ControllerManager(t.Context(), s.Dir, edge.API, "deployment,replicaset,garbagecollector")
	s.Must(err)
	s.Watchover(manager)
	s.Must(manager.Launch())
	awaitPods := func(want int64) {
		s.Eventually("the pods", func() error {
			got := s.Get(s.Cluster, s.Path("pods")).Get("items.#").Int()
			return site.Expect(got == want, "there are %d, not %d", got, want)
		})
	}
	s.Create(apps(s, "deployments"), `{"metadata":{"name":"web"},"spec":{"replicas":3,"selector":{"matchLabels":{"a":"b"}},
		"template":{"metadata":{"labels":{"a":"b"}},"spec":{"containers":[{"name":"c","image":"i"}]}}}}`)
	awaitPods(3)
	s.Until("the garbage collector to watch every resource", func() bool { return s.Metric(edge.Admin, "metarelay_edge_views", "live") > 45 })

	s.Cut(edge)
	s.Patch(apps(s, "deployments/web"), `{"spec":{"replicas":5}}`)
	s.Mend(edge)
	awaitPods(5)
	s.Cut(edge)
	s.Do(s.Cluster, http.MethodDelete, apps(s, "deployments/web"), "")
	s.Mend(edge)
	awaitPods(0)
	if output := manager.Output(); strings.Contains(output, "Failed to watch") || strings.Contains(output, "watch ended with error") {
		t.Errorf("the controller manager's informers stumbled:\n%s", manager.Tail(20))
	}
}
