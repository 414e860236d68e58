// Package linklocal gives the node an address that its pods can reach.
package linklocal

import (
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
)

// Add puts an address on the loopback device, which needs no kernel module. Pods
// reach it through their gateway. It stays when the program ends, so that pods'
// calls are then refused at once instead of leaving the node.
func Add(ip net.IP) error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	present, err := netlink.AddrList(nil, netlink.FAMILY_V4)
	if err != nil {
		return err
	}
	for _, address := range present {
		if address.IP.Equal(ip) {
			return nil
		}
	}
	// With the host's scope, the address is never the source of the node's own traffic.
	if err := netlink.AddrAdd(loopback, &netlink.Addr{IPNet: netlink.NewIPNet(ip), Scope: int(netlink.SCOPE_HOST)}); err != nil {
		return fmt.Errorf("cannot add %s to the loopback device, which needs CAP_NET_ADMIN: %w", ip, err)
	}
	return nil
}
