//go:build !linux

package usage

import "net"

// packetsOf knows nothing here, so headers are not counted.
func packetsOf(*net.TCPConn) (packets, resent int64) { return 0, 0 }
