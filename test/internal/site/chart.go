package site

import (
	"os"
	"slices"
	"strings"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// ChartScope names the variable that makes every cloud run as the chart would run
// it, with its service account and its flags. Its value is "cluster" or "namespace".
const ChartScope = "METARELAY_CHART"

// Release is an installed chart.
type Release struct {
	// Kubeconfig is that of the cloud's service account, and Args are its Deployment's.
	Kubeconfig string
	Args       []string
	Account    api.Client
}

// Helm runs helm against the cluster, in the test's system namespace.
func (s *Site) Helm(args ...string) error {
	return s.HelmIn(s.SystemNamespace(), args...)
}

// HelmIn is Helm in any namespace.
func (s *Site) HelmIn(namespace string, args ...string) error {
	s.T.Helper()
	helm, err := tools.Find(s.T.Context(), "helm", s.T.Logf)
	if err != nil {
		return err
	}
	home := []string{"HELM_CACHE_HOME=" + s.Dir, "HELM_CONFIG_HOME=" + s.Dir, "HELM_DATA_HOME=" + s.Dir}
	return tools.Run(s.T.Context(), tools.Root(), home, helm, append(args, "--kubeconfig="+s.Plane.Kubeconfig, "--namespace="+namespace)...)
}

// InstallChart installs or upgrades the chart as the release "metarelay", with values as for --set.
func (s *Site) InstallChart(values ...string) Release {
	s.T.Helper()
	return s.InstallChartFrom("deploy/chart", "--set="+strings.Join(values, ","))
}

// InstallChartFrom is InstallChart for any chart, with helm's flags.
func (s *Site) InstallChartFrom(chart string, flags ...string) Release {
	s.T.Helper()
	s.Must(s.Helm(append([]string{"upgrade", "--install", "metarelay", chart, "--create-namespace"}, flags...)...))
	within := "/namespaces/" + s.SystemNamespace()
	pod := s.Get(s.Cluster, "/apis/apps/v1"+within+"/deployments/metarelay-cloud").Get("spec.template.spec")
	r := Release{Account: s.Cluster.As(s.Create("/api/v1"+within+"/serviceaccounts/"+pod.Get("serviceAccountName").Str+"/token", `{}`).Get("status.token").Str)}
	r.Kubeconfig = s.Kubeconfig("chart", r.Account)
	for _, arg := range pod.Get("containers.0.args").Array() {
		// A test's servers stay on loopback.
		if !strings.HasPrefix(arg.Str, "--admin-listen=") {
			r.Args = append(r.Args, arg.Str)
		}
	}
	s.Eventually("the chart's roles to count", func() error { return r.Account.Get(s.T.Context(), "/api/v1"+within+"/secrets").Err() })
	return r
}

// ExpectCloudOn waits until the chart's replicas are scheduled, and checks that they are on exactly these nodes, given in order.
func (s *Site) ExpectCloudOn(replicas int, nodes ...string) {
	s.T.Helper()
	var got []string
	s.Eventually("the replicas to be scheduled", func() error {
		pods := s.Get(s.Cluster, "/api/v1/namespaces/"+s.SystemNamespace()+"/pods?labelSelector=app.kubernetes.io/component=cloud")
		got = nil
		for _, node := range pods.Get("items.#.spec.nodeName").Array() {
			got = append(got, node.Str)
		}
		return Expect(len(got) == replicas, "they are on %q", got)
	})
	slices.Sort(got)
	if !slices.Equal(slices.Compact(slices.Clone(got)), nodes) {
		s.T.Errorf("the replicas are on %q, want %q", got, nodes)
	}
}

// defaultCloud returns the kubeconfig and the flags of a cloud for which a test names none.
func (s *Site) defaultCloud() (string, []string) {
	scope := os.Getenv(ChartScope)
	if scope == "" {
		return s.Plane.Kubeconfig, nil
	}
	if s.release == nil {
		values := []string{"relay.impersonateNodes={*}"}
		if scope == "namespace" {
			values = append(values, "relay.namespaces={kube-public,"+s.Namespace+"}")
		}
		s.release = new(s.InstallChart(values...))
	}
	return s.release.Kubeconfig, s.release.Args
}
