//go:build kubeedge

package kubeedge

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// hostSettings keep a CloudCore on loopback, and off the machine's files and iptables.
const hostSettings = `apiVersion: cloudcore.config.kubeedge.io/v1alpha1
kind: CloudCore
kubeAPIConfig: {kubeConfig: %[1]q}
commonConfig: {monitorServer: {bindAddress: %[2]q}}
modules:
  cloudHub:
    advertiseAddress: [127.0.0.1]
    tlsCAFile: %[3]s/none
    tlsCAKeyFile: %[3]s/none
    tlsCertFile: %[3]s/none
    tlsPrivateKeyFile: %[3]s/none
    unixsocket: {enable: false, address: "unix://%[3]s/socket"}
    websocket: {address: 127.0.0.1, port: %[4]s}
    https: {address: 127.0.0.1, port: %[5]s}
  dynamicController: {enable: true}
  iptablesManager: {enable: false}
`

// host is a CloudCore as a plain process, with the account, the rights and the CRDs of KubeEdge's chart.
type host struct {
	*site.Site
	// cloud has the relay's addresses. Its own process, which is never started, runs the commands.
	cloud *relay.Cloud
	// account calls the apiserver as CloudCore does, and hub its CloudHub.
	account, hub api.Client
	file         string
}

func newHost(t *testing.T) *host {
	t.Parallel()
	s := site.New(t, nil, relay.Binaries{Cloud: built("metarelay-cloud"), Edge: built("metarelay-edge")})
	s.ControllerManager("clusterrole-aggregation")
	s.Must(s.HelmIn("kubeedge", "install", "cloudcore", theirSource("manifests/charts/cloudcore"), "--create-namespace"))
	token := s.Create("/api/v1/namespaces/kubeedge/serviceaccounts/cloudcore/token", `{}`).Get("status.token").Str
	h := &host{Site: s, cloud: s.NewCloud(s.Plane.Kubeconfig), account: s.Cluster.As(token), hub: api.New("https://"+process.FreeAddress(), "")}
	s.AwaitCode(h.account, "/apis/devices.kubeedge.io/v1beta1/devices", http.StatusOK)
	h.file = h.write("cloudcore.yaml", fmt.Sprintf(hostSettings,
		s.Kubeconfig("cloudcore", h.account), process.FreeAddress(), s.Dir, portOf(process.FreeAddress()), portOf(strings.TrimPrefix(h.hub.URL, "https://"))))
	return h
}

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address) // it is the test's own
	return port
}

func (h *host) write(name, content string) string {
	file := filepath.Join(h.Dir, name)
	h.Must(os.WriteFile(file, []byte(content), 0o600))
	return file
}

func (h *host) adminAddress() string { return strings.TrimPrefix(h.cloud.Admin.URL, "http://") }

// installChart returns the flag for the settings that the chart makes.
func (h *host) installChart() string {
	h.Must(h.Helm("install", "metarelay", "deploy/chart", "--create-namespace",
		"--set=kubeedge.enabled=true,cloud.extraArgs={--listen="+h.cloud.Address+",--admin-listen="+h.adminAddress()+"}"))
	settings := h.Get(h.Cluster, "/api/v1/namespaces/kubeedge/configmaps/metarelay-cloud").Get(`data.cloud\.yaml`).Str
	return "--metarelay-config=" + h.write("cloud.yaml", settings)
}

// ownSettings returns the flag for a relay that has no account of its own.
func (h *host) ownSettings(more string) string {
	return "--metarelay-config=" + h.write("cloud.yaml", fmt.Sprintf("listen: %s\nadmin-listen: %s\nsystem-namespace: %s\n%s", h.cloud.Address, h.adminAddress(), h.SystemNamespace(), more))
}

// process is ready when CloudHub is.
func (h *host) process(program string, flags ...string) *process.Process {
	p := &process.Process{
		Path: program, Args: append([]string{"--config=" + h.file}, flags...), Log: filepath.Join(h.T.TempDir(), "cloudcore.log"),
		Ready: func(ctx context.Context) error { return h.hub.Get(ctx, "/ca.crt").Err() },
	}
	h.Watchover(p)
	return p
}
