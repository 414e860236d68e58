//go:build linux

package realnode

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
)

// port is a place on the router, with a subnet of its own.
type port struct {
	number    byte
	behindNAT bool
}

var controlPlanePort, cloudPort = port{number: 0}, port{number: 1}

// CloudAddress is the load balancer's. The router sends it to the cloud's node, whose kube-proxy does the rest.
var CloudAddress = net.IPv4(198, 18, 100, 1)

func (p port) device() string { return fmt.Sprint("port", p.number) }

// address is a private one behind NAT, and else one of the range that is reserved for tests.
func (p port) address(host byte) net.IP {
	if p.behindNAT {
		return net.IPv4(192, 168, p.number, host)
	}
	return net.IPv4(198, 18, p.number, host)
}

func (p port) gateway() net.IP { return p.address(1) }
func (p port) machine() net.IP { return p.address(2) }

// router joins networks. It has no route beyond them, nor to any pod.
type router struct {
	*Network
	// metered has its links carry packets as a wire does, and not many joined into one.
	metered bool
}

func newRouter(metered bool) (router, error) {
	network, err := newNetwork()
	if err != nil {
		return router{}, err
	}
	return router{network, metered}, network.within(func() error { return os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0o600) })
}

// attach gives a network a link to the router.
func (r router) attach(n *Network, p port) error {
	const uplink = "uplink"
	n.Address = p.machine()
	if err := r.links.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: p.device()}, PeerName: uplink, PeerNamespace: netlink.NsFd(n.namespace)}); err != nil {
		return err
	}
	if r.metered {
		if err := n.links.LinkSetGSOMaxSegs(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: uplink}}, 1); err != nil {
			return err
		}
	}
	err := errors.Join(r.bringUp(p.device(), p.gateway()), n.bringUp(uplink, n.Address), n.links.RouteAdd(&netlink.Route{Gw: p.gateway()}))
	if err != nil || p != cloudPort {
		return err
	}
	return r.links.RouteAdd(&netlink.Route{Dst: netlink.NewIPNet(CloudAddress), Gw: n.Address})
}

func (r router) detach(p port) error {
	return r.links.LinkDel(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: p.device()}})
}

// nft runs nftables' commands in the router, with the program that is under root.
func (r router) nft(ctx context.Context, root, commands string) (string, error) {
	var output bytes.Buffer
	cmd := exec.CommandContext(ctx, "/usr/sbin/nft", strings.TrimSpace(commands))
	cmd.Stdout, cmd.Stderr, cmd.Dir, cmd.SysProcAttr = &output, &output, "/", &syscall.SysProcAttr{Chroot: root}
	if err := r.Run(cmd); err != nil {
		return "", fmt.Errorf("nft: %w: %s", err, &output)
	}
	return output.String(), nil
}
