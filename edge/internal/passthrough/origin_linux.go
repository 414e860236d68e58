package passthrough

import (
	"encoding/binary"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// dialed returns the address that a client has connected to, before kube-proxy changed it, or the zero value.
func dialed(conn *net.TCPConn) (address netip.AddrPort) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return address
	}
	_ = raw.Control(func(fd uintptr) { // it fails only for a closed connection
		// That option's value has room for a sockaddr_in.
		if value, err := unix.GetsockoptIPv6Mreq(int(fd), unix.IPPROTO_IP, unix.SO_ORIGINAL_DST); err == nil {
			address = netip.AddrPortFrom(netip.AddrFrom4([4]byte(value.Multiaddr[4:8])), binary.BigEndian.Uint16(value.Multiaddr[2:4]))
		}
	})
	return address
}
