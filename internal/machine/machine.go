// Package machine owns what a cloud or an edge takes from the computer that it runs on:
// the network and the beehive host. The simulator puts its own in their place, to run
// many of both in one process.
package machine

import (
	"context"
	"net"
	"sync"

	"github.com/metarelay/metarelay/pkg/messagelayer"
)

// Machine is the surroundings of one cloud or edge.
type Machine struct {
	Listen func(ctx context.Context, network, address string) (net.Listener, error)
	Dial   func(ctx context.Context, network, address string) (net.Conn, error)
	// LayerSuffix keeps the names of beehive modules apart from those of other machines in the process.
	LayerSuffix string
	// Register hands the modules to whoever runs them.
	Register func(*messagelayer.Layer) error
	// Committed is called after each transaction that the store commits, and before the next write to its files.
	Committed func()
}

// simulated is by listen address. An argument would have to be part of the released API of cloud and edge.
var simulated sync.Map

// Simulate makes m the machine of the next cloud or edge whose Config.Listen is address.
func Simulate(address string, m Machine) { simulated.Store(address, m) }

// For returns the machine of a cloud or edge whose Config.Listen is address.
func For(address string) Machine {
	found, _ := simulated.LoadAndDelete(address)
	if m, ok := found.(Machine); ok {
		return m
	}
	// TCP keep-alives would cost a metered link more than the heartbeats do.
	return Machine{
		Listen:    (&net.ListenConfig{KeepAlive: -1}).Listen,
		Dial:      (&net.Dialer{KeepAlive: -1}).DialContext,
		Register:  (*messagelayer.Layer).Register,
		Committed: func() {},
	}
}
