//go:build packaging

package packaging

import (
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/site"
)

var lackingPattern = regexp.MustCompile(`the cloud may not (.*?), so `)

// lacking returns the rights that a cloud with some flags says it lacks.
func lacking(s *site.Site, flags []string) (rights []string) {
	// It fails, as no cloud has run.
	output, _ := exec.CommandContext(s.T.Context(), s.Binaries.Cloud, append([]string{"check"}, flags...)...).Output()
	if !regexp.MustCompile(`(?m)^\w+ +rights `).Match(output) {
		s.T.Fatalf("the check has not got to the rights:\n%s", output)
	}
	for _, match := range lackingPattern.FindAllStringSubmatch(string(output), -1) {
		rights = append(rights, strings.Split(match[1], ", ")...)
	}
	return slices.Compact(slices.Sorted(slices.Values(rights)))
}

// granted returns the rights in the chart's roles, in the words of the check.
func granted(s *site.Site) (rights []string) {
	for _, role := range append(s.Get(s.Cluster, "/apis/rbac.authorization.k8s.io/v1/roles").Get("items").Array(), s.Get(s.Cluster, "/apis/rbac.authorization.k8s.io/v1/clusterroles").Get("items").Array()...) {
		if !strings.HasSuffix(role.Get("metadata.name").Str, "metarelay-cloud") {
			continue
		}
		for _, rule := range role.Get("rules").Array() {
			for _, verb := range rule.Get("verbs").Array() {
				for _, target := range targetsOf(rule) {
					rights = append(rights, strings.TrimSuffix(verb.Str+" "+target+" in "+role.Get("metadata.namespace").Str, " in "))
				}
			}
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(rights)))
}

func targetsOf(rule gjson.Result) (targets []string) {
	for _, path := range rule.Get("nonResourceURLs").Array() {
		targets = append(targets, path.Str)
	}
	for _, resource := range rule.Get("resources").Array() {
		target := strings.TrimSuffix(resource.Str+"."+rule.Get("apiGroups.0").Str, ".")
		if name := rule.Get("resourceNames.0"); name.Exists() {
			target += " named " + name.Str
		}
		targets = append(targets, target)
	}
	return targets
}

func TestCloudNamesExactlyTheRightsThatTheChartGrants(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	s.ControllerManager("csrsigning")
	bare := s.Kubeconfig("bare", s.Cluster.As(s.Account("bare").Token))
	// By default, every account may get the issuer's documents and /readyz.
	for _, binding := range []string{"system:service-account-issuer-discovery", "system:public-info-viewer", "system:discovery"} {
		s.Delete("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/" + binding)
	}
	for _, values := range [][]string{
		{"relay.kubelets=false"},
		{"relay.namespaces={default," + s.Namespace + "}", "relay.resources={configmaps,*.apps}"},
		{"relay.kubelets=false", "relay.servingCertificates=false", "relay.autonomy=false", "relay.nodeLabels=false", "relay.edgeUpgrades=false"},
	} {
		release := s.InstallChart(values...)
		if got, want := lacking(s, append(release.Args, "--kubeconfig="+bare)), granted(s); !slices.Equal(got, want) {
			t.Errorf("with %s, an account without rights lacks\n%q\nand the chart grants\n%q", values, got, want)
		}
		s.Eventually("the chart's account to lack nothing", func() error {
			got := lacking(s, append(release.Args, "--kubeconfig="+release.Kubeconfig))
			return site.Expect(len(got) == 0, "it lacks %q", got)
		})
	}
}
