package edge

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/eventqueue"
	"github.com/metarelay/metarelay/edge/internal/metaserver"
	"github.com/metarelay/metarelay/edge/internal/nodeca"
	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/edge/internal/overlay"
	"github.com/metarelay/metarelay/edge/internal/passthrough"
	"github.com/metarelay/metarelay/edge/internal/pods"
	"github.com/metarelay/metarelay/edge/internal/podtoken"
	"github.com/metarelay/metarelay/edge/internal/prefetch"
	"github.com/metarelay/metarelay/edge/internal/reserved"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/serve"
)

// kubelet is the parts that keep a whole node working. It is nil without --kubelet-kubeconfig, and its methods then change nothing.
type kubelet struct {
	metaserver.Kubelet
	// address is where pods reach the edge.
	address     netip.AddrPort
	ca          *nodeca.CA
	roots       *nodeca.Roots
	reserved    *reserved.Addresses
	passthrough *passthrough.Switch
	prefetcher  *prefetch.Prefetcher
	// access is set before anything runs, as are the client's parts.
	access *access
}

func (n *node) loadKubelet(up *uplink.Uplink) (*kubelet, error) {
	if n.KubeletKubeconfig == "" {
		n.forgetKubelet()
		return nil, nil
	}
	bound, _ := n.securePort.Addr().(*net.TCPAddr)
	k := &kubelet{address: netip.AddrPortFrom(netip.MustParseAddr(n.LinkLocalAddress).Unmap(), bound.AddrPort().Port()), roots: nodeca.LoadRoots(n.store, up)}
	key, err := n.dir.Key(datadir.TokensKey)
	if err != nil {
		return nil, err
	}
	if k.ca, err = nodeca.Load(n.dir, n.NodeName); err != nil {
		return nil, err
	}
	if err := k.ca.WriteKubeconfig(n.KubeletKubeconfig, "https://"+reachable(bound).String()); err != nil {
		return nil, fmt.Errorf("--kubelet-kubeconfig: %w", err)
	}
	k.Client = &nodeclient.Client{}
	k.Pods = pods.Load(n.NodeName, n.store)
	k.Events = eventqueue.Load(n.store, n.registry)
	k.Tokens, err = podtoken.New(podtoken.Options{
		Node: n.NodeName, Key: key, Store: n.store, Pods: k.Pods, Now: func() time.Time { return k.access.contact.Now() },
		Post: func(ctx context.Context, uri string, body []byte) ([]byte, error) {
			return k.Client.Do(ctx, http.MethodPost, uri, runtime.ContentTypeJSON, body)
		},
	})
	if err != nil {
		return nil, err
	}
	k.prefetcher = prefetch.New(prefetch.Options{
		Node: n.NodeName, Client: k.Client, Pods: k.Pods, Reach: func(ctx context.Context) error { return k.access.contact.Await(ctx) },
	})
	k.Issued = k.prefetcher.Issued
	k.Lacking = func() error {
		// Whoever asks is about to rely on it.
		defer n.store.SyncSoon()
		return k.prefetcher.Lacking()
	}
	k.reserved = reserved.Load(n.store, k.address.Addr())
	k.passthrough = passthrough.New(passthrough.Options{
		Store: n.store, Pods: k.Pods, Service: func(ctx context.Context) netip.AddrPort { return k.Overlays.ServiceAddress(ctx) },
	})
	return k, nil
}

// forgetKubelet takes the pods' tokens off the disk of a node whose kubelet has gone back to the apiserver.
func (n *node) forgetKubelet() {
	if len(n.store.Entries(store.PodTokens)) > 0 {
		if err := os.Remove(n.dir.Path(datadir.TokensKey)); err != nil {
			klog.ErrorS(err, "Cannot remove the key of the stored tokens")
		}
	}
	for _, kind := range []store.Kind{store.PodTokens, store.PodReports} {
		entries := n.store.Entries(kind)
		for key := range entries {
			entries[key] = nil
		}
		if len(entries) > 0 {
			n.store.Save(kind, entries)
		}
	}
}

// reachable is the address at which a process on the node reaches a listener.
func reachable(bound *net.TCPAddr) *net.TCPAddr {
	if bound.IP.IsUnspecified() {
		return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: bound.Port}
	}
	return bound
}

// connect gives the parts what they need of the rest of the node, which has needed them to be made.
func (k *kubelet) connect(node string, a *access, router *source.Router) *metaserver.Kubelet {
	if k == nil {
		return nil
	}
	k.access = a
	k.Client.Gate, k.Client.Router = a.gate, router
	k.Overlays = overlay.New(overlay.Options{
		Node:  overlay.Node{Name: node, Address: k.address, CA: k.ca.PEM()},
		Below: source.Parsed{Router: router}, Follow: k.Client.Follow, Pods: k.Pods, Reserved: k.reserved.All, Apiservers: k.passthrough.SetApiservers,
	})
	return &k.Kubelet
}

// trace returns the context for an attempt to connect to the cloud.
func (k *kubelet) trace(ctx context.Context) context.Context {
	if k == nil {
		return ctx
	}
	return k.reserved.Trace(ctx)
}

// sorting returns a listener without the connections that are not for the edge.
func (k *kubelet) sorting(port net.Listener) net.Listener {
	if k == nil {
		return port
	}
	return k.passthrough.Listener(port)
}

func (k *kubelet) run(ctx context.Context) error {
	if k == nil {
		return nil
	}
	contact := k.access.contact
	return serve.All(ctx, k.roots.Run, k.Overlays.Run, k.Tokens.Run, k.prefetcher.Run,
		func(ctx context.Context) error {
			return k.Pods.Run(ctx, k.Client, func() bool { return !contact.IsLost() })
		},
		func(ctx context.Context) error { return k.Events.Run(ctx, k.Client, contact.Await) })
}
