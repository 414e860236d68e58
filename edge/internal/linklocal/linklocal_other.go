//go:build !linux

package linklocal

import (
	"errors"
	"net"
)

// Add works on Linux only.
func Add(net.IP) error { return errors.New("adding an address works on Linux only") }
