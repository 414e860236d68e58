//go:build !linux

package passthrough

import (
	"net"
	"net/netip"
)

func dialed(*net.TCPConn) netip.AddrPort { return netip.AddrPort{} }
