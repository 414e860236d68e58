//go:build packaging

package packaging

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestEndToEndUnderTheChartsAccountInClusterScope(t *testing.T) {
	t.Parallel()
	tests := mainTests
	if os.Geteuid() == 0 {
		tests = append([]string{"TestPodWithOnlyInClusterConfigReadsThroughTheLinkLocalAddress"}, tests...)
	}
	endToEnd(t, []string{site.ChartScope + "=cluster"}, tests...)
}

func TestEndToEndUnderTheChartsAccountInNamespaceScope(t *testing.T) {
	t.Parallel()
	endToEnd(t, []string{site.ChartScope + "=namespace"}, withinANamespace...)
}

func TestChartGivesTheRightsThatItsValuesNameAndNoMore(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	s.Must(s.Helm("lint", "--strict", "deploy/chart"))
	for _, mistake := range []string{"relay.namespace=shop", "relay.namespaces=shop", "image.tag=20261225"} {
		if err := s.Helm("template", "deploy/chart", "--set="+mistake); err == nil || !strings.Contains(err.Error(), "schema") {
			t.Errorf("%s gives %v", mistake, err)
		}
	}
	expectRights(s, s.InstallChart().Account, map[string]bool{
		`"verb":"watch","group":"example.com","resource":"mice"`:         true,
		`"verb":"get","resource":"nodes","subresource":"proxy"`:          false,
		`"verb":"create","resource":"pods","namespace":"default"`:        false,
		`"verb":"update","resource":"secrets","namespace":"default"`:     false,
		`"verb":"impersonate","resource":"users","name":"system:node:a"`: false,
	})
	release := s.InstallChart("relay.namespaces={"+s.Namespace+"}", "relay.resources={configmaps,*.apps}", "relay.impersonateNodes={a}", "relay.servingCertificates=false")
	within := `,"namespace":"` + s.Namespace + `"`
	expectRights(s, release.Account, map[string]bool{
		`"verb":"watch","group":"apps","resource":"deployments"` + within:                       true,
		`"verb":"impersonate","resource":"users","name":"system:node:a"`:                        true,
		`"verb":"impersonate","resource":"users","name":"admin"`:                                false,
		`"verb":"get","resource":"secrets"` + within:                                            false,
		`"verb":"list","resource":"configmaps","namespace":"default"`:                           false,
		`"verb":"create","group":"certificates.k8s.io","resource":"certificatesigningrequests"`: false,
	})
	expectRelay(s, s.Edge(s.CloudAs(release.Kubeconfig, release.Args...), "edge"))

	const signer = "beta.eks.amazonaws.com/app-serving"
	release = s.InstallChart("relay.resources={configmaps}", "relay.namespaces={"+s.Namespace+"}",
		"relay.servingSigner="+signer, "relay.servingOmitLoopback=true", "relay.reviewEachPod=true", "relay.aggregatedGroups={example.com}")
	approve, own := `"verb":"approve","group":"certificates.k8s.io","resource":"signers","name":`, `,"namespace":"`+s.SystemNamespace()+`"`
	expectRights(s, release.Account, map[string]bool{
		approve + `"` + signer + `"`:                                              true,
		approve + `"kubernetes.io/kubelet-serving"`:                               false,
		`"verb":"list","group":"apiregistration.k8s.io","resource":"apiservices"`: true,
		`"verb":"list","resource":"configmaps","name":"kube-root-ca.crt"` + own:   true,
		`"verb":"list","resource":"configmaps"` + own:                             false,
	})
	settings, err := relay.Run(t.Context(), s.Binaries.Cloud, append(release.Args, "--print-config")...)
	s.Must(err)
	for _, want := range []string{"serving-signer: " + signer, "serving-omit-loopback: true", "review-each-pod: true", "example.com"} {
		if !strings.Contains(settings, want) {
			t.Errorf("the cloud's settings lack %q:\n%s", want, settings)
		}
	}
}

func TestChartsDaemonSetHasArgumentsAndProbesThatWork(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	if err := s.Helm("template", "deploy/chart", "--set=edge.enabled=true"); err == nil || !strings.Contains(err.Error(), "edge.cloud is required") {
		t.Errorf("without an address: %v", err)
	}
	cloud := s.NewCloud("")
	edge := s.NewEdge(cloud, "edge", "--token=")
	release := s.InstallChart("edge.enabled=true", "edge.cloud={"+edge.Link.Address+"}", "edge.linkLocalAddress=", "edge.tlsSecret=own", "edge.adminListen="+strings.TrimPrefix(edge.Admin.URL, "http://"))
	s.Start(cloud.Process)
	token, err := relay.Run(t.Context(), cloud.Path, "token", "create", "--kubeconfig="+release.Kubeconfig, "--system-namespace="+s.SystemNamespace(), "--node="+edge.Name)
	s.Must(errors.Join(err, os.WriteFile(filepath.Join(s.Dir, edge.Name+".token"), []byte(token), 0o600)))

	// The test does the kubelet's part: the variable, the mounts and the probes.
	workloads := "/apis/apps/v1/namespaces/" + s.SystemNamespace()
	container := s.Get(s.Cluster, workloads+"/daemonsets/metarelay-edge").Get("spec.template.spec.containers.0")
	mount := container.Get(`volumeMounts.#(name=="tokens").mountPath`).Str
	_, _, err = s.Plane.ClientCertificate("tls", "own")
	s.Must(err)
	tlsMount := container.Get(`volumeMounts.#(name=="tls").mountPath`).Str
	edge.Args = []string{"--data-dir=" + edge.DataDir, "--listen=" + strings.TrimPrefix(edge.API.URL, "https://")}
	for _, arg := range container.Get("args").Array() {
		edge.Args = append(edge.Args, strings.NewReplacer(mount+"/$(NODE_NAME)", filepath.Join(s.Dir, edge.Name+".token"), "$(NODE_NAME)", edge.Name, tlsMount, s.Plane.Dir).Replace(arg.Str))
	}
	s.Start(edge.Process)
	expectRelay(s, edge)
	if s.Metric(edge.Admin, "metarelay_edge_certificate_expiry_timestamp_seconds", "serving") == 0 {
		t.Error("the edge does not serve the certificate of edge.tlsSecret")
	}
	for _, probe := range []string{"livenessProbe", "readinessProbe"} {
		get := container.Get(probe + ".httpGet")
		s.Get(api.New("http://"+net.JoinHostPort(get.Get("host").Str, get.Get("port").Raw), ""), get.Get("path").Str)
		s.Get(cloud.Admin, s.Get(s.Cluster, workloads+"/deployments/metarelay-cloud").Get("spec.template.spec.containers.0."+probe+".httpGet.path").Str)
	}
}

func TestChartsDaemonSetJoinsWithTheNodesOwnCertificate(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	joinCA := "--set-file=relay.joinCA=" + s.Plane.CAFile
	release, workloads := s.InstallChartFrom("deploy/chart", joinCA), "/apis/apps/v1/namespaces/"+s.SystemNamespace()

	// The test does the kubelet's part: the variable and the mounts.
	pod := s.Get(s.Cluster, workloads+"/deployments/metarelay-cloud").Get("spec.template.spec")
	for name, content := range s.Get(s.Cluster, "/api/v1/namespaces/"+s.SystemNamespace()+"/configmaps/"+pod.Get("volumes.0.configMap.name").Str).Get("data").Map() {
		s.Must(os.WriteFile(filepath.Join(s.Dir, name), []byte(content.Str), 0o600))
	}
	for i, arg := range release.Args {
		release.Args[i] = strings.Replace(arg, pod.Get("containers.0.volumeMounts.0.mountPath").Str, s.Dir, 1)
	}
	cloud := s.CloudAs(release.Kubeconfig, release.Args...)
	edge := s.NewEdge(cloud, "edge", "--token=")
	certFile, keyFile, err := s.Plane.ClientCertificate("node", "system:node:"+edge.Name, "system:nodes")
	s.Must(err)
	s.InstallChartFrom("deploy/chart", joinCA, "--set=edge.enabled=true,edge.cloud={"+edge.Link.Address+"},edge.linkLocalAddress=,edge.adminListen="+strings.TrimPrefix(edge.Admin.URL, "http://"),
		"--set=edge.joinCertFile="+certFile+",edge.joinKeyFile="+keyFile+",edge.cloudCAPin="+strings.TrimSpace(s.Command(cloud, "ca", "pin")))
	pod = s.Get(s.Cluster, workloads+"/daemonsets/metarelay-edge").Get("spec.template.spec")
	if dir := filepath.Dir(certFile); pod.Get(`volumes.#(name=="join-0").hostPath.path`).Str != dir || pod.Get(`containers.0.volumeMounts.#(name=="join-0").mountPath`).Str != dir {
		t.Errorf("the pod does not mount %s: %s", dir, pod)
	}
	edge.Args = []string{"--data-dir=" + edge.DataDir, "--listen=" + strings.TrimPrefix(edge.API.URL, "https://")}
	for _, arg := range pod.Get("containers.0.args").Array() {
		edge.Args = append(edge.Args, strings.NewReplacer("/etc/metarelay", s.Dir, "$(NODE_NAME)", edge.Name).Replace(arg.Str))
	}
	s.Start(edge.Process)
	expectRelay(s, edge)
}

func TestChartsFileOfSettingsSaysWhatItsFlagsDo(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	// The chart must know each flag that takes no value.
	defaults, err := relay.Run(t.Context(), s.Binaries.Cloud, "--print-config")
	s.Must(err)
	var switches string
	for _, match := range regexp.MustCompile(`(?m)^(\S+): (true|false)$`).FindAllStringSubmatch(defaults, -1) {
		switches += "--" + match[1] + ","
	}
	release := s.InstallChart("relay.autonomy=false", "relay.reviewEachPod=true", "relay.namespaces={default,"+s.Namespace+"}",
		"cloud.extraArgs={--controllers,-node-status,--serving-addresses=192.0.2.1,--serving-addresses,192.0.2.2,"+switches+"-v2,--drain-time,5s}")
	file := filepath.Join(s.Dir, "cloud.yaml")
	s.Must(os.WriteFile(file, []byte(s.Get(s.Cluster, "/api/v1/namespaces/"+s.SystemNamespace()+"/configmaps/metarelay-cloud").Get(`data.cloud\.yaml`).Str), 0o600))
	fromFlags, flagsErr := relay.Run(t.Context(), s.Binaries.Cloud, append(release.Args, "--admin-listen=:10011", "--print-config")...)
	fromFile, fileErr := relay.Run(t.Context(), s.Binaries.Cloud, "--config="+file, "--print-config")
	if err := errors.Join(flagsErr, fileErr); err != nil || fromFile != fromFlags || !strings.Contains(fromFile, "pprof: true") {
		t.Errorf("%v: the flags give\n%s\nand the file\n%s", err, fromFlags, fromFile)
	}
	if err := s.Helm("template", "deploy/chart", "--set=relay.joinCA=-----BEGIN CERTIFICATE----- -----BEGIN EC PRIVATE KEY-----"); err == nil || !strings.Contains(err.Error(), "private key") {
		t.Errorf("a join CA with its key gives %v", err)
	}
	for _, stray := range []string{"false", "--drain-time"} {
		err := s.Helm("template", "metarelay", "deploy/chart", "--set=kubeedge.enabled=true,cloud.extraArgs={--pprof,"+stray+"}")
		if err == nil || !strings.Contains(err.Error(), stray+`" is no flag`) {
			t.Errorf("in CloudCore, the stray argument %s gives %v", stray, err)
		}
	}
}
