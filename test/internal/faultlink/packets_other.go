//go:build !linux

package faultlink

import (
	"net"
	"syscall"
)

func limitSegments(string, string, syscall.RawConn) error { return nil }

func packetsOf(net.Conn) int64 { return 0 }
