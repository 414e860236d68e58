package sites

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/cloud/internal/informer"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// nodesLinger is how long the Nodes are followed after the last rule has gone.
const nodesLinger = time.Minute

// nodes follows the Nodes' labels while somebody holds it.
type nodes struct {
	// Fixed.
	collection *collection.Collection
	// changed is the topology's, and advanced fires when the fields under mu change.
	changed  *signal
	advanced signal

	// Owned by run's goroutine.
	listed   map[string]record.Labels
	failures failures

	mu      sync.Mutex
	holders int
	// layout is nil until the Nodes are known.
	layout *layout
}

func (n *nodes) hold() (release func()) {
	n.addHolders(1)
	return func() { n.addHolders(-1) }
}

func (n *nodes) addHolders(more int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.holders += more
	n.advanced.fire()
}

func (n *nodes) held() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.holders > 0
}

// known stays true for as long as the nodes are held, and nodesLinger after that.
func (n *nodes) known() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.layout != nil
}

func (n *nodes) await(ctx context.Context) error { return n.advanced.until(ctx, n.known) }

func (n *nodes) run(ctx context.Context) {
	for n.advanced.until(ctx, n.held) == nil && ctx.Err() == nil {
		following, stop := context.WithCancel(ctx)
		var running sync.WaitGroup
		running.Go(func() { follow(following, n.collection, n.apply) })
		n.awaitUnused(ctx)
		stop()
		running.Wait()
		n.forget()
	}
}

func (n *nodes) awaitUnused(ctx context.Context) {
	for n.advanced.until(ctx, func() bool { return !n.held() }) == nil {
		lingering, cancel := context.WithTimeout(ctx, nodesLinger)
		err := n.advanced.until(lingering, n.held)
		cancel()
		if err != nil {
			return
		}
	}
}

// forget leaves the layout to a holder who has just come, until the next list replaces it.
func (n *nodes) forget() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.holders == 0 {
		n.layout = nil
	}
}

func (n *nodes) apply(step *informer.Step) {
	switch step.Kind {
	case informer.Described:
		n.listed = map[string]record.Labels{}
	case informer.Listed:
		n.listed[step.Record.Key] = step.Record.PackedLabels()
	case informer.Synced:
		n.replace(n.listed)
		n.listed, n.failures = nil, failures{}
	case informer.Changed:
		n.relabel(step.Record.Key, step.Record.PackedLabels())
	case informer.Deleted:
		n.relabel(step.Record.Key, "")
	case informer.End:
		n.fail(step.Err)
	case informer.Bookmark, informer.Current, informer.Paused:
	}
}

func (n *nodes) replace(labels map[string]record.Labels) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.layout = newLayout(labels)
	n.advanced.fire()
	n.changed.fire()
}

func (n *nodes) relabel(node string, labels record.Labels) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.layout.labels[node] != labels {
		n.layout.relabel(node, labels)
		n.changed.fire()
	}
}

// fail lets a cloud that may not read Nodes go on without labels. Otherwise one annotation would stop the endpoints of all Services.
func (n *nodes) fail(err error) {
	if isForbidden(err) && !n.known() {
		n.replace(map[string]record.Labels{})
	}
	n.failures.log(err, "Cannot follow Nodes, so their labels may have no effect on sites")
}

// sitesOf returns the site of each of some nodes, at one moment.
func (n *nodes) sitesOf(r rule, names []string) []*Site {
	n.mu.Lock()
	defer n.mu.Unlock()
	found := make([]*Site, len(names))
	for i, name := range names {
		if n.layout != nil {
			found[i] = n.layout.siteOf(name, r.label)
		}
		if found[i] == nil {
			found[i] = newSite([]string{name})
		}
	}
	return found
}

// Site is nodes that see the same endpoints. It never changes.
type Site struct {
	// nodes are in order.
	nodes  []string
	digest protocol.Digest
}

func newSite(nodes []string) *Site {
	slices.Sort(nodes)
	return &Site{nodes: nodes, digest: protocol.DigestOf([]byte(strings.Join(nodes, " ")))}
}

func (s *Site) has(node string) bool {
	_, found := slices.BinarySearch(s.nodes, node)
	return found
}
