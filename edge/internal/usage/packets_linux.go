package usage

import (
	"net"

	"golang.org/x/sys/unix"
)

// packetsOf asks the kernel how many packets a connection has had, and how many bytes it has sent again.
func packetsOf(conn *net.TCPConn) (packets, resent int64) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, 0
	}
	_ = raw.Control(func(fd uintptr) { // a closed connection has no more
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			packets, resent = int64(info.Segs_in)+int64(info.Segs_out), int64(info.Bytes_retrans) //nolint:gosec // a count
		}
	})
	return packets, resent
}
