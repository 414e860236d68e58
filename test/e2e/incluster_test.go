//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	// podFiles makes the test program act as a pod, with this directory as its service account's.
	podFiles         = "METARELAY_TEST_POD_FILES"
	linkLocalAddress = "169.254.20.51"
)

func init() {
	if files := os.Getenv(podFiles); files != "" {
		if err := runPod(files); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
		os.Exit(0)
	}
}

// runPod prints the ConfigMaps of its namespace as a list and a watch give them. It knows nothing of the relay.
func runPod(files string) error {
	const mounted = "/var/run/secrets/kubernetes.io/serviceaccount"
	if err := errors.Join(syscall.Mount("tmpfs", "/var/run", "tmpfs", 0, ""), os.MkdirAll(filepath.Dir(mounted), 0o700), os.Symlink(files, mounted)); err != nil {
		return err
	}
	config, err := rest.InClusterConfig()
	if err != nil {
		return err
	}
	maps := kubernetes.NewForConfigOrDie(config).CoreV1().ConfigMaps(os.Getenv("POD_NAMESPACE"))
	list, err := maps.List(context.Background(), metav1.ListOptions{})
	if err != nil {
		return err
	}
	w, err := maps.Watch(context.Background(), metav1.ListOptions{})
	if err != nil {
		return err
	}
	fmt.Print("listed ", len(list.Items), ", watched ", (<-w.ResultChan()).Type)
	return nil
}

// within runs a function on a thread that is in a network namespace. Sockets and processes that it makes stay there.
func within(s *site.Site, namespace netns.NsHandle, do func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	s.Must(err)
	defer home.Close()
	s.Must(netns.Set(namespace))
	defer func() { s.Must(netns.Set(home)) }()
	return do()
}

func newNamespace(s *site.Site) (netns.NsHandle, *netlink.Handle) {
	home, err := netns.Get()
	s.Must(err)
	defer home.Close()
	var made netns.NsHandle
	if err := within(s, home, func() (err error) { made, err = netns.New(); return err }); err != nil {
		s.T.Skipf("SKIPPED: network namespaces need root: %v", err)
	}
	handle, err := netlink.NewHandleAt(made)
	s.Must(err)
	s.T.Cleanup(func() { handle.Close(); _ = made.Close() })
	return made, handle
}

func bringUp(s *site.Site, in *netlink.Handle, device, address string) {
	link, err := in.LinkByName(device)
	s.Must(err)
	if address != "" {
		parsed, err := netlink.ParseAddr(address)
		s.Must(err)
		s.Must(in.AddrAdd(link, parsed))
	}
	s.Must(in.LinkSetUp(link))
}

// bridge carries connections from a listener in the node's namespace to an address outside it.
func bridge(l net.Listener, to string) {
	for inside, err := l.Accept(); err == nil; inside, err = l.Accept() {
		go func() {
			defer inside.Close()
			outside, err := (&net.Dialer{}).DialContext(context.Background(), "tcp", to)
			if err != nil {
				return
			}
			go func() { _, _ = io.Copy(outside, inside); _ = outside.Close() }()
			_, _ = io.Copy(inside, outside)
		}()
	}
}

func TestPodWithOnlyInClusterConfigReadsThroughTheLinkLocalAddress(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("SKIPPED: network namespaces need root")
	}
	s := newCluster(t)
	nodeSpace, node := newNamespace(s)
	podSpace, pod := newNamespace(s)
	s.Must(node.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "node0"}, PeerName: "pod0", PeerNamespace: netlink.NsFd(podSpace)}))
	bringUp(s, node, "lo", "")
	bringUp(s, node, "node0", "192.0.2.1/24")
	bringUp(s, pod, "pod0", "192.0.2.2/24")
	s.Must(pod.RouteAdd(&netlink.Route{Gw: net.IPv4(192, 0, 2, 1)}))

	edge := s.NewEdge(s.Cloud(), "edge", "--link-local-address="+linkLocalAddress, "--listen=127.0.0.1:10551")
	s.Must(within(s, nodeSpace, func() error {
		uplink, err := (&net.ListenConfig{}).Listen(t.Context(), "tcp", edge.Link.Address)
		if err == nil {
			t.Cleanup(func() { _ = uplink.Close() })
			go bridge(uplink, edge.Link.Address)
		}
		return errors.Join(err, edge.Launch())
	}))
	account, _ := s.Reader("app", "configmaps")
	s.ConfigMap("a")
	files := filepath.Join(s.Dir, "serviceaccount")
	s.Must(errors.Join(os.Mkdir(files, 0o700), os.Link(s.Plane.CAFile, filepath.Join(files, "ca.crt")),
		os.WriteFile(filepath.Join(files, "token"), []byte(s.PodToken(account.Name, "app", edge.Name)), 0o600)))
	awaitPod := func(want string) {
		s.Eventually("the pod", func() error {
			return within(s, podSpace, func() error {
				cmd := exec.CommandContext(t.Context(), "/proc/self/exe")
				cmd.Env = []string{podFiles + "=" + files, "POD_NAMESPACE=" + s.Namespace, "KUBERNETES_SERVICE_HOST=" + linkLocalAddress, "KUBERNETES_SERVICE_PORT=10551"}
				cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
				output, err := cmd.CombinedOutput()
				return site.Expect(strings.Contains(string(output), want), "it said %q, %v", output, err)
			})
		})
	}
	s.AwaitLog(edge, "self-signed certificate until the cluster's signer answers")
	awaitPod("certificate signed by unknown authority")

	signer, err := s.Plane.ControllerManager(t.Context(), s.Dir, s.Cluster, "csrsigning")
	s.Must(err)
	signer.Args = append(signer.Args, "--cluster-signing-duration=20s")
	s.Watchover(signer)
	s.Must(signer.Launch())
	awaitPod("listed 1, watched ADDED")
	signer.Args = signer.Args[:len(signer.Args)-1]
	signer.Kill()
	s.Must(signer.Launch())
	s.Until("a renewal by the signer of long certificates", func() bool {
		return strings.Contains(edge.Output(), fmt.Sprintf(`cluster's signer" expires="%d-`, time.Now().AddDate(0, 0, 365).UTC().Year()))
	})

	edge.Link.Cut()
	edge.Kill()
	s.Must(within(s, nodeSpace, edge.Launch))
	awaitPod("listed 1, watched ADDED")
}
