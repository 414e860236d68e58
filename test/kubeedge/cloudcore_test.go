//go:build kubeedge

package kubeedge

import (
	"debug/buildinfo"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/metarelay/metarelay/test/internal/endtoend"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"

	"sigs.k8s.io/yaml"
)

// rules are what CloudCore's own account may do, in order.
func (h *host) rules() (rules []string) {
	for _, namespace := range []string{"kubeedge", h.SystemNamespace()} {
		review := h.Do(h.account, http.MethodPost, "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", `{"spec":{"namespace":"`+namespace+`"}}`)
		for _, rule := range append(review.Get("status.resourceRules").Array(), review.Get("status.nonResourceRules").Array()...) {
			rules = append(rules, rule.Raw)
		}
	}
	return slices.Sorted(slices.Values(rules))
}

func TestCloudCoreRelaysAWatchAcrossAnOutageAndARestart(t *testing.T) {
	h := newHost(t)
	before := h.rules()
	core := h.process(ours, h.installChart())
	h.Start(core)
	h.AwaitCode(h.cloud.Admin, "/readyz", http.StatusOK)
	edge := h.Edge(h.cloud, "edge")
	reader, _ := h.Reader("app", "configmaps")
	w := h.Watch(edge.API.As(reader.Token), h.Path("configmaps"))
	h.ConfigMap("online")
	h.ExpectEvents(w, "ADDED online")
	// No request of a caller's may run as the relay's account.
	h.ExpectStatus(edge.API.As("unknown").Get(t.Context(), h.Path("secrets")), http.StatusUnauthorized)
	h.ExpectStatus(edge.API.As(reader.Token).Do(t.Context(), http.MethodPatch, h.Path("pods/a"), "{}"), http.StatusForbidden, reader.User)

	h.Cut(edge)
	h.ConfigMap("offline")
	h.ExpectNames(edge.API.As(reader.Token), h.Path("configmaps"), "online")
	h.Mend(edge)
	h.ExpectEvents(w, "ADDED online", "ADDED offline")
	if ready := h.Get(h.cloud.Admin, "/readyz"); string(ready.Body) != "ok" || strings.Contains(core.Output(), "lacks permissions") {
		t.Errorf("the shipped rights do not suffice: %s", ready)
	}

	leases := "/apis/coordination.k8s.io/v1/namespaces/" + h.SystemNamespace() + "/leases"
	h.Until("the relay to lead", func() bool {
		return h.Cluster.Get(t.Context(), leases+"/metarelay-leader").Get("spec.holderIdentity").Str != ""
	})
	core.Signal(syscall.SIGTERM)
	h.AwaitLog(core, "Letting the nodes go")
	h.Get(h.hub, "/ca.crt")
	if code := core.Wait(site.Patience); code != 0 {
		t.Errorf("after SIGTERM it exits with %d", code)
	}
	if left := h.Get(h.Cluster, leases); left.Get(`items.#(metadata.name=="metarelay-leader").spec.holderIdentity`).Str != "" || strings.Contains(site.Names(left), "metarelay-replica") {
		t.Errorf("a Lease is still held: %s", left)
	}
	h.ConfigMap("restart")
	h.Start(core)
	h.ExpectEvents(w, "ADDED online", "ADDED offline", "ADDED restart")
	if after := h.rules(); !slices.Equal(after, before) {
		t.Errorf("CloudCore's account had the rights\n%s\nand now has\n%s", before, after)
	}
}

var startedModule = regexp.MustCompile(`starting module (\S+)`)

func modulesOf(p *process.Process) (names []string) {
	for _, match := range startedModule.FindAllStringSubmatch(p.Output(), -1) {
		names = append(names, match[1])
	}
	return slices.Sorted(slices.Values(names))
}

func TestWithTheRelayOffItIsCloudCoreAsBefore(t *testing.T) {
	h := newHost(t)
	for _, flag := range []string{"--defaultconfig", "--minconfig", "--help"} {
		want, err := relay.Run(t.Context(), built("cloudcore"), flag)
		h.Must(err)
		// Settings of the relay's, even bad ones, must not get in the way of printing.
		got, err := relay.Run(t.Context(), ours, flag, "--config="+h.file, h.ownSettings("nonsense: 1"))
		if theirPart, _, _ := strings.Cut(got, "\nRelay flags:"); err != nil || theirPart != want {
			t.Errorf("%s gives %v and\n%s\nwant\n%s", flag, err, got, want)
		}
	}
	var modules [][]string
	for _, p := range []*process.Process{h.process(built("cloudcore")), h.process(ours), h.process(ours, "--metarelay-config=")} {
		h.Start(p)
		h.AwaitLog(p, "starting module dynamiccontroller")
		p.Signal(syscall.SIGTERM)
		p.Wait(site.Patience)
		h.AwaitLog(p, "Get os signal terminated")
		modules = append(modules, modulesOf(p))
	}
	if !slices.Equal(modules[0], modules[1]) || !slices.Equal(modules[0], modules[2]) {
		t.Errorf("the stock CloudCore and ours start the modules %q", modules)
	}
	h.ExpectStatus(h.Cluster.Get(t.Context(), "/api/v1/namespaces/metarelay-system"), http.StatusNotFound)
}

func TestUnderKubeEdgesOwnRightsTheRelayIsUnreadyAndSaysWhy(t *testing.T) {
	h := newHost(t)
	core := h.process(ours, h.ownSettings(""))
	h.Start(core)
	for _, right := range []string{"create tokenreviews", "create subjectaccessreviews", "patch leases", "create certificatesigningrequests"} {
		h.AwaitLog(core, right)
		h.Eventually(right, func() error {
			ready := h.cloud.Admin.Get(t.Context(), "/readyz")
			return site.Expect(ready.Code == http.StatusServiceUnavailable && strings.Contains(string(ready.Body), right), "/readyz says %s", ready)
		})
	}
}

func expectExit(h *host, p *process.Process, parts ...string) {
	h.T.Helper()
	h.Must(p.Launch())
	code := p.Wait(site.Patience)
	for _, part := range parts {
		if code != 1 || !strings.Contains(p.Output(), part) {
			h.T.Errorf("it exits with %d, and should say %q:\n%s", code, part, p.Tail(10))
		}
	}
}

func TestRelayThatCannotStartEndsCloudCoreAndSaysWhy(t *testing.T) {
	h := newHost(t)
	expectExit(h, h.process(ours, "--metarelay-config=/nowhere.yaml"), "/nowhere.yaml")
	expectExit(h, h.process(ours, h.ownSettings("lisen: x\ndrain-time: -1s")), `cloud.yaml:4: "lisen"`, "--drain-time")
	expectExit(h, h.process(ours, h.ownSettings("service-account: absent/absent")), "cannot get a token for --service-account absent/absent")
	taken, err := (&net.ListenConfig{}).Listen(t.Context(), "tcp", h.cloud.Address)
	h.Must(err)
	defer taken.Close()
	expectExit(h, h.process(ours, h.ownSettings("")), "the relay cannot start", "address already in use")
}

// buildOwn builds a CloudCore from a main.go, by the page's commands.
func buildOwn(h *host, source string) string {
	dir := h.T.TempDir()
	h.Must(os.WriteFile(filepath.Join(dir, "main.go"), []byte(source), 0o600))
	env := []string{"METARELAY=" + tools.Root(), "GOFLAGS=" + os.Getenv("GOFLAGS") + " -ldflags=-w " + sharedTags}
	h.Must(tools.Run(h.T.Context(), dir, env, "sh", "-ec", documented(h.Site, "sh", "go mod edit")))
	return filepath.Join(dir, "cloudcore")
}

func TestDocumentedCloudCoreWithAControllerAnswersANode(t *testing.T) {
	h := newHost(t)
	h.Start(h.process(buildOwn(h, documented(h.Site, "go", "package main")), h.installChart()))
	h.AwaitCode(h.cloud.Admin, "/readyz", http.StatusOK)
	edge := h.NewEdge(h.cloud, "edge")
	h.Must(tools.Run(t.Context(), tools.Root(), nil, "go", "build", "-ldflags=-w", "-o", h.Dir+"/", "./examples/edgecore"))
	edge.Path = filepath.Join(h.Dir, "edgecore")
	h.Start(edge.Process)
	h.AwaitLog(edge, "hello")
}

func TestRelayThatFailsLaterEndsCloudCoreAndSaysWhy(t *testing.T) {
	h := newHost(t)
	const failing = `Run: func(context.Context, *cloud.Shared) error { return os.ErrClosed },`
	source := strings.Replace(documented(h.Site, "go", "package main"), "Handle:", failing+"\nHandle:", 1)
	expectExit(h, h.process(buildOwn(h, source), h.installChart()), "the relay has failed: controller greeter: "+os.ErrClosed.Error())
}

// The stand-in for Docker lists the context, which must have what the Dockerfile copies.
func TestDocumentedImageBuildHasItsFiles(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	block, err := tools.Documented(page, "sh", "make cloudcore-image")
	if err == nil {
		const docker = `#!/bin/sh -e
for context; do :; done
for file in $(sed -n 's|^COPY \(.*\) /usr/local/bin/$|\1|p' "$4"); do "$context/$file" --help; echo "$file $6" >> "$0.log"; done`
		err = os.WriteFile(filepath.Join(dir, "docker"), []byte(docker), 0o700)
	}
	if err == nil {
		err = tools.Run(t.Context(), tools.Root(), []string{"DOCKER=" + filepath.Join(dir, "docker"), "DIST=" + dir}, "sh", "-ec", block)
	}
	copied, _ := os.ReadFile(filepath.Join(dir, "docker.log"))
	if want := "cloudcore " + ourImage + "\nmetarelay-cloud " + ourImage + "\n"; err != nil || string(copied) != want {
		t.Errorf("got %v, and the files\n%s", err, copied)
	}
}

func TestCloudPassesTheMainTestsOnKubeEdgesModules(t *testing.T) {
	info, err := buildinfo.ReadFile(built("metarelay-cloud"))
	if err != nil || !strings.Contains(info.String(), "k8s.io/client-go\tv1.32.10-kubeedge1") {
		t.Fatalf("the build has other modules: %v\n%s", err, info)
	}
	if err := tools.Run(t.Context(), module, []string{"CGO_ENABLED=0"}, "go", "build", sharedTags, "github.com/metarelay/metarelay/pkg/..."); err != nil {
		t.Fatal(err)
	}
	endtoend.Run(t, []string{"METARELAY_CLOUD=" + built("metarelay-cloud")}, endtoend.Main...)
}

var hexDumpRow = regexp.MustCompile(`(?m)^\s*[0-9a-f]{8}  [0-9a-f ]+\|(.*)\|$`)

// CloudCore's own modules log every Secret at this level, so the test looks for the tokens that only the relay handles.
func TestRelayInCloudCoreLogsNoTokenAtAnyLevel(t *testing.T) {
	h := newHost(t)
	core := h.process(ours, h.installChart(), "-v=10")
	h.Start(core)
	h.AwaitCode(h.cloud.Admin, "/readyz", http.StatusOK)
	reader, _ := h.Reader("app", "configmaps")
	h.Get(h.Edge(h.cloud, "edge").API.As(reader.Token), h.Path("configmaps"))
	var dumped strings.Builder
	for _, row := range hexDumpRow.FindAllStringSubmatch(core.Output(), -1) {
		dumped.WriteString(row[1])
	}
	if dumped.Len() == 0 {
		t.Error("at this level CloudCore should dump its own bodies")
	}
	// Every account's token has this header, the relay's own too.
	if header, _, _ := strings.Cut(reader.Token, "."); strings.Contains(core.Output()+dumped.String(), header) {
		t.Error("the log has a token")
	}
}

func TestCheckFromTheDeskSeesACloudCoreThatDoesNotRun(t *testing.T) {
	h := newHost(t)
	core := h.process(ours, h.installChart())
	h.Start(core)
	h.AwaitCode(h.cloud.Admin, "/readyz", http.StatusOK)
	h.Must(core.Stop())
	patch, err := os.ReadFile(filepath.Join(tools.Root(), "deploy/kubeedge/relay-on.yaml"))
	h.Must(err)
	h.Do(h.Cluster.With("Content-Type", "application/strategic-merge-patch+json"), http.MethodPatch, "/apis/apps/v1/namespaces/kubeedge/deployments/cloudcore", toJSON(h, patch))
	_, err = relay.Run(t.Context(), h.cloud.Path, slices.Concat([]string{"check", "--controllers=*,-serving-certificates"}, h.cloud.Shared)...)
	if err == nil || !strings.Contains(err.Error(), "failed: replicas, cloudcore") {
		t.Errorf("got %v", err)
	}
}

func toJSON(h *host, text []byte) string {
	converted, err := yaml.YAMLToJSON(text)
	h.Must(err)
	return string(converted)
}
