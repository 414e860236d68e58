//go:build release

package release

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/site"
)

func TestChartUpgradesWithReusedValuesAndKeepsTheFirstReplicaOffEdges(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		s := site.New(t, nil, release.Binaries)
		s.ControllerManager("deployment,replicaset")
		s.Scheduler()
		installed := s.InstallChartFrom(chartOf(release), "--set=cloud.replicas=0,edge.enabled=true,edge.cloud={relay.example.com}")
		old := s.CloudAs(installed.Kubeconfig, installed.Args...)
		shop := s.Edge(old, "shop").Name
		s.Must(old.Stop())
		s.Node(shop)
		s.Node("centre")
		s.Patch(site.NodePath(shop), `{"metadata":{"annotations":{"metarelay.io/autonomy":"30d"}}}`)
		s.Create(s.Path("pods"), `{"metadata":{"name":"till"},"spec":{"nodeName":%q,"containers":[{"name":"main","image":"x"}]}}`, shop)

		// Today's cloud may come before today's rights.
		s.Binaries = today.Binaries
		cloud := s.CloudAs(installed.Kubeconfig, installed.Args...)
		idle := map[string]string{"autonomy": "patch pods", "node-labels": "patch nodes"}
		for controller, missing := range idle {
			s.AwaitLog(cloud, fmt.Sprintf("controller=%q missing=%q", controller, missing))
		}
		s.Edge(cloud, "depot")
		s.Get(cloud.Admin, "/readyz")
		s.Must(cloud.Stop())
		if count := strings.Count(cloud.Output(), "stays idle"); count != len(idle) {
			t.Errorf("the log speaks of missing rights %d times:\n%s", count, cloud.Output())
		}

		upgraded := s.InstallChartFrom(chartOf(today), "--reuse-values", "--set=cloud.replicas=3")
		s.ExpectCloudOn(3, "centre")
		daemonSet := s.Get(s.Cluster, "/apis/apps/v1/namespaces/"+s.SystemNamespace()+"/daemonsets/metarelay-edge")
		if daemonSet.Get("spec.updateStrategy.type").Str != "OnDelete" || daemonSet.Get(`metadata.annotations.metarelay\.io/max-unavailable`).Str != "1" {
			t.Errorf("the DaemonSet is not the cloud's to upgrade: %s", daemonSet)
		}
		if !slices.Equal(upgraded.Args, installed.Args) {
			t.Errorf("the cloud's flags were %q, and are %q, which the released image may not know", installed.Args, upgraded.Args)
		}
		s.CloudAs(upgraded.Kubeconfig, upgraded.Args...)
		s.Until("the Node to be labelled, and its pod kept", func() bool {
			labelled := strings.Contains(s.Get(s.Cluster, site.NodePath(shop)).Get("metadata.labels").Raw, "metarelay-edge")
			return labelled && s.Get(s.Cluster, s.Path("pods/till")).Get("metadata.annotations").Exists()
		})
		s.Must(s.Helm("rollback", "metarelay"))
	})
}
