package overlay

import (
	"context"
	"net/netip"
	"sync"

	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/edge/internal/pods"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Node is what the rules know of the node that never changes.
type Node struct {
	Name string
	// Address is where pods reach the edge, and CA, as PEM, what they trust it by.
	Address netip.AddrPort
	CA      []byte
}

// Options are the overlays' parts.
type Options struct {
	Node Node
	// Below answers with Objects and Events alone, as source.Parsed does.
	Below source.Source
	// Follow is nodeclient's.
	Follow func(context.Context, *selector.Selector, nodeclient.Table)
	Pods   *pods.Table
	// Reserved returns the addresses that the link needs, in order, and a channel that is closed when they change.
	Reserved func() ([]netip.Addr, <-chan struct{})
	// Apiservers hears the endpoints that kube-proxy was not given.
	Apiservers func([]netip.AddrPort)
}

// Overlays gathers the facts, and has the rules.
type Overlays struct {
	options  Options
	node     Node
	history  *history
	versions *versions
}

// New returns them.
func New(options Options) *Overlays {
	return &Overlays{options: options, node: options.Node, history: newHistory(), versions: newVersions()}
}

// Run keeps the facts current until ctx ends.
func (o *Overlays) Run(ctx context.Context) error {
	scope, err := selector.Parse(protocol.Scope{Version: "v1", Resource: "services"})
	if err != nil {
		return err
	}
	table := newServiceTable()
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() { o.options.Follow(ctx, scope, table) })
	for {
		local := o.options.Pods.Current()
		reserved, reservedChanged := o.options.Reserved()
		o.history.add(gather(table.published.Load(), local, reserved))
		select {
		case <-local.Replaced:
		case <-table.changed:
		case <-reservedChanged:
		case <-ctx.Done():
			return nil
		}
	}
}

// ServiceAddress returns the cluster address of the kubernetes Service, or the zero value. Just after the start it waits for that.
func (o *Overlays) ServiceAddress(ctx context.Context) netip.AddrPort {
	return o.history.loaded(ctx).apiserver
}

// KnownServiceAddress is ServiceAddress without the wait.
func (o *Overlays) KnownServiceAddress() netip.AddrPort { return o.history.latest().apiserver }
