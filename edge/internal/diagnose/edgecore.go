package diagnose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"path/filepath"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/internal/endpoint"
)

// KubeEdge's defaults.
const (
	edgecoreFile    = "/etc/kubeedge/config/edgecore.yaml"
	stockMetaserver = "127.0.0.1:10550"
	kubeletDir      = "/var/lib/kubelet"
)

// hostnameFile names the node of an edgecore that is given no name.
const hostnameFile = "/proc/sys/kernel/hostname"

// movedMetaserver is where docs/kubeedge.md puts KubeEdge's, to make room for the edge.
const movedMetaserver = "127.0.0.1:10553"

// edgecoreSettings is the part of edgecore.yaml that concerns the edge.
type edgecoreSettings struct {
	FeatureGates map[string]bool `json:"featureGates"`
	Modules      struct {
		Edged struct {
			HostnameOverride string `json:"hostnameOverride"`
			RootDirectory    string `json:"rootDirectory"`
		} `json:"edged"`
		MetaManager struct {
			MetaServer struct {
				Enable bool   `json:"enable"`
				Server string `json:"server"`
			} `json:"metaServer"`
		} `json:"metaManager"`
	} `json:"modules"`
}

// edgecore is what this machine has of KubeEdge.
type edgecore struct {
	file     string
	settings edgecoreSettings
	// unread is why the file's settings are not known.
	unread error
	// running is nil if it does not run.
	running *program
}

func (n *node) readEdgecore() edgecore {
	e := edgecore{running: n.findProgram("edgecore")}
	e.file = cmp.Or(e.running.file("--config"), edgecoreFile)
	text, err := command.ReadSmallFile(n.path(e.file))
	// The parser's own error may quote the file, which may have a token.
	if err == nil && yaml.Unmarshal(text, &e.settings) != nil {
		err = fmt.Errorf("%s is not the YAML of an edgecore's settings", e.file)
	}
	e.unread = err
	return e
}

func (e edgecore) podsDir() string {
	return filepath.Join(cmp.Or(e.settings.Modules.Edged.RootDirectory, kubeletDir), "pods")
}

func (n *node) tryEdgecore(ctx context.Context, e edgecore) {
	switch {
	case e.running == nil && errors.Is(e.unread, fs.ErrNotExist):
		return
	case e.running.flag("--config") == "" && errors.Is(e.unread, fs.ErrNotExist):
		n.Skip("edgecore", "a program of that name runs, but without "+edgecoreFile+" it is not taken for KubeEdge's")
		return
	case e.unread != nil:
		n.Fail("edgecore", e.unread.Error(), unlessDenied(e.unread, "Correct the file."))
		return
	}
	hostname, _ := command.ReadSmallFile(n.path(hostnameFile)) // then it is not known
	if name := strings.ToLower(cmp.Or(e.settings.Modules.Edged.HostnameOverride, strings.TrimSpace(string(hostname)))); name != "" && name != n.config.NodeName {
		n.Fail("edgecore", fmt.Sprintf("it is the node %q, so its pods' tokens do not work at the edge of %q", name, n.config.NodeName), "Give the edge that name, or none beside --join-cert-file.")
	}
	n.tryMetaserver(ctx, e)
	n.tryPodVariables(e)
}

// tryMetaserver looks at KubeEdge's own, which stays for keadm.
func (n *node) tryMetaserver(ctx context.Context, e edgecore) {
	stock := e.settings.Modules.MetaManager.MetaServer
	address := cmp.Or(stock.Server, stockMetaserver)
	switch {
	case !stock.Enable:
		n.Skip("keadm", "KubeEdge's metaserver is off, so `keadm ctl` does not work here, with or without the edge")
	case samePort(address, n.config.InsecureListen) || samePort(address, n.config.Listen) || samePort(address, n.config.AdminListen):
		n.Fail("keadm", "KubeEdge's metaserver and the edge both want the port of "+address+", and whichever starts second fails",
			"Set modules.metaManager.metaServer.server in "+e.file+" to "+movedMetaserver+", and restart edgecore and then the edge.")
	case n.settle(ctx, func() error { return n.connect(ctx, endpoint.OnThisMachine(address)) }) != nil:
		n.Fail("keadm", "KubeEdge's metaserver does not answer at "+address+", where `keadm ctl` looks for it", "Restart edgecore, so that it takes its settings, and see its log.")
	default:
		n.Pass("keadm", "`keadm ctl` has KubeEdge's metaserver at "+address)
	}
	if address == movedMetaserver && !samePort(stockMetaserver, n.config.InsecureListen) {
		n.Warn("edgemesh", "KubeEdge's metaserver has left "+stockMetaserver+" to the edge, which is not set to serve there", "Give the edge `insecure-listen: "+stockMetaserver+"`, or move the metaserver back.")
	}
}

func connect(ctx context.Context, address string) error {
	conn, err := (&net.Dialer{Timeout: callTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return err
	}
	return conn.Close()
}

func samePort(a, b string) bool {
	_, portA, _ := net.SplitHostPort(a) // an empty address has none
	_, portB, _ := net.SplitHostPort(b)
	return portA != "" && portA == portB
}

// tryPodVariables looks at the two variables that edged copies into each container, over the pod's own.
func (n *node) tryPodVariables(e edgecore) {
	switch {
	case n.config.LinkLocalAddress == "":
		n.Fail("edgecore", "pods cannot reach the edge", "Give the edge `link-local-address: 169.254.20.51`.")
		return
	case e.settings.Modules.MetaManager.MetaServer.Enable && e.settings.FeatureGates["requireAuthorization"]:
		n.Fail("edgecore", "with the feature gate requireAuthorization, it leads pods to its own metaserver whatever its environment says",
			"Turn that gate or the metaserver off in "+e.file+", and restart edgecore. docs/kubeedge.md has what each costs.")
		return
	case e.running == nil:
		n.Warn("edgecore", "it does not run", "Start it, and check again.")
		return
	case e.running.environment == nil:
		n.Skip("edgecore", "only root can see where it leads pods")
		return
	}
	got := net.JoinHostPort(e.running.variable("METASERVER_DUMMY_IP"), e.running.variable("METASERVER_DUMMY_PORT"))
	if want := n.podAddress(); got != want {
		n.Fail("edgecore", fmt.Sprintf("it gives pods the API address %q, not %s", strings.Trim(got, ":"), want),
			"Install deploy/kubeedge/edgecore-metarelay.conf with that address, as docs/kubeedge.md says, and restart edgecore.")
		return
	}
	n.Pass("edgecore", "it leads the pods that it starts to "+got)
}
