package faultlink

import (
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// limitSegments gives loopback the packets of an Ethernet.
func limitSegments(_, _ string, raw syscall.RawConn) (err error) {
	const segment = 1460
	_ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, segment) })
	return err
}

// packetsOf is 0 for a connection that is closed, or none of the kernel's.
func packetsOf(conn net.Conn) (packets int64) {
	tcp, is := conn.(*net.TCPConn)
	if !is {
		return 0
	}
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
				packets = int64(info.Segs_in) + int64(info.Segs_out)
			}
		})
	}
	return packets
}
