package sim

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/metarelay/metarelay/internal/machine"
	"github.com/metarelay/metarelay/pkg/messagelayer"
	"github.com/metarelay/metarelay/test/sim/internal/memnet"
)

// lives numbers the starts in this process, as beehive's module names must be unique in it.
var lives atomic.Int64

// life is one program from its start to its end.
type life struct {
	host *memnet.Host
	// stop is a clean stop. After host.Kill it only frees the program's goroutines, since nobody hears of it.
	stop context.CancelFunc
}

// newLife prepares the machine for the next program that listens on an address.
func newLife(network *memnet.Network, listen string, committed func(*life)) *life {
	ctx, stop := context.WithCancel(context.Background())
	l := &life{host: network.NewHost(), stop: stop}
	machine.Simulate(listen, machine.Machine{
		Listen: l.host.Listen, Dial: l.host.Dial, LayerSuffix: fmt.Sprint("-", lives.Add(1)), Committed: func() { committed(l) },
		Register: func(layer *messagelayer.Layer) error {
			layer.Start(ctx)
			go func() { must(layer.Wait()) }()
			return nil
		},
	})
	return l
}

func (l *life) kill() {
	l.host.Kill()
	l.stop()
}
