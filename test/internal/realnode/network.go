//go:build linux

package realnode

import (
	"context"
	"net"
	"net/http"
	"os/exec"
	"runtime"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/metarelay/metarelay/test/internal/api"
)

// Network is a network namespace.
type Network struct {
	// Address is where the others reach it, once the router has attached it.
	Address   net.IP
	namespace netns.NsHandle
	links     *netlink.Handle
}

func openNetwork(namespace netns.NsHandle) (*Network, error) {
	links, err := netlink.NewHandleAt(namespace, syscall.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	return &Network{namespace: namespace, links: links}, links.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
}

func currentNetwork() (*Network, error) {
	namespace, err := netns.Get()
	if err != nil {
		return nil, err
	}
	return openNetwork(namespace)
}

func newNetwork() (*Network, error) {
	var namespace netns.NsHandle
	if err := awayFromHome(func() (err error) {
		namespace, err = netns.New()
		return err
	}); err != nil {
		return nil, err
	}
	return openNetwork(namespace)
}

// awayFromHome lets a function change its thread's network, and changes it back.
func awayFromHome(do func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	if err != nil {
		return err
	}
	defer home.Close()
	outcome := do()
	if err := netns.Set(home); err != nil {
		panic(err) // other goroutines would get a thread in the wrong network
	}
	return outcome
}

// within runs a function in the network. Sockets and processes that it makes stay there.
func (n *Network) within(do func() error) error {
	return awayFromHome(func() error {
		if err := netns.Set(n.namespace); err != nil {
			return err
		}
		return do()
	})
}

// Spawn starts a command in the network.
func (n *Network) Spawn(cmd *exec.Cmd) error { return n.within(cmd.Start) }

// Run runs a command in the network, to its end.
func (n *Network) Run(cmd *exec.Cmd) error {
	if err := n.Spawn(cmd); err != nil {
		return err
	}
	return cmd.Wait()
}

// Dial connects from the network. The address must be numeric, as names are looked up on other threads.
func (n *Network) Dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = n.within(func() (err error) {
		conn, err = (&net.Dialer{}).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Client returns a client that calls the same server as the same caller, from the network.
func (n *Network) Client(c api.Client) api.Client {
	c.HTTP = api.New(c.URL, c.Token).HTTP
	c.HTTP.Transport.(*http.Transport).DialContext = n.Dial //nolint:forcetypeassert // api.New makes one
	return c
}

func (n *Network) bringUp(device string, address net.IP) error {
	link, err := n.links.LinkByName(device)
	if err != nil {
		return err
	}
	if err := n.links.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: address, Mask: net.CIDRMask(24, 32)}}); err != nil {
		return err
	}
	return n.links.LinkSetUp(link)
}

// close lets the kernel remove the network, once nothing runs in it.
func (n *Network) close() error {
	n.links.Close()
	return n.namespace.Close()
}
