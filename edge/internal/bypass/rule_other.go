//go:build !linux

package bypass

import (
	"errors"
	"net/netip"
)

func open(netip.AddrPort) (shut func(), err error) { return nil, errors.ErrUnsupported }
