// Package discovery keeps a copy of the apiserver's discovery documents, its version
// and its token issuer's documents, and gives nodes the ones that they lack.
package discovery

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	pollEvery = 5 * time.Second
	// minSpacing bounds the rate of polls that nodes can cause.
	minSpacing = 100 * time.Millisecond
	// doubtAfter the last poll that succeeded, nodes are told that their copies may be behind.
	doubtAfter = 9 * time.Second
)

// Catalog is the current set of documents.
type Catalog struct {
	// Fixed.
	cluster *cluster.Cluster
	fetcher *fetcher
	wanted  chan struct{}
	// polled is closed when the first poll has ended, however that went.
	polled <-chan struct{}

	announcer announcer // owned by the polling goroutine

	mu   sync.Mutex
	next *poll
	// documents are those of the last poll that succeeded.
	documents map[uint64]protocol.Document
}

// poll is one look at the cluster. Its results are set before done is closed.
type poll struct {
	done      chan struct{}
	documents map[uint64]protocol.Document
	sum       uint64
	err       error
}

// New returns a catalog that announces changes through deliver.
func New(c *cluster.Cluster, deliver func(exchange.Delivery)) *Catalog {
	return newCatalog(c, newFetcher(c), deliver)
}

func newCatalog(c *cluster.Cluster, f *fetcher, deliver func(exchange.Delivery)) *Catalog {
	first := &poll{done: make(chan struct{})}
	return &Catalog{
		cluster: c, fetcher: f, wanted: make(chan struct{}, 1), polled: first.done,
		announcer: announcer{deliver: deliver, succeededAt: time.Now()}, next: first,
	}
}

// Run polls until ctx ends. Discovery cannot be watched.
func (c *Catalog) Run(ctx context.Context) error {
	return serve.All(ctx, c.keepPolling, c.fetcher.leaves.run, c.fetcher.readers.run)
}

func (c *Catalog) keepPolling(ctx context.Context) error {
	for {
		began := time.Now()
		p := c.poll(ctx)
		if ctx.Err() == nil {
			c.announcer.note(p, c.cluster.Down())
		}
		select {
		case <-time.After(pollEvery):
		case <-c.wanted:
			time.Sleep(time.Until(began.Add(minSpacing)))
		case <-ctx.Done():
			return nil
		}
	}
}

func (c *Catalog) poll(ctx context.Context) *poll {
	c.mu.Lock()
	p := c.next
	c.next = &poll{done: make(chan struct{})}
	c.mu.Unlock()
	defer close(p.done)
	p.documents, p.err = c.fetcher.fetch(ctx)
	if p.err != nil {
		klog.V(1).InfoS("Discovery failed", "err", p.err)
		return p
	}
	for hash := range p.documents {
		p.sum += hash
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.documents = p.documents
	return p
}

// Reachable fails while the apiserver does not answer at all. A replica whose polls fail can still serve nodes.
func (c *Catalog) Reachable() error {
	if c.cluster.Down() {
		return errors.New("the apiserver does not answer")
	}
	return nil
}

// Namespaced says whether a resource is known to have its objects in namespaces. While discovery
// has never been read, all count as such, so that a sick cluster opens no way round --namespaces.
func (c *Catalog) Namespaced(gvr schema.GroupVersionResource) bool {
	<-c.polled
	at := pathOf(gvr.Group, gvr.Version)
	c.mu.Lock()
	documents := c.documents
	c.mu.Unlock()
	for _, d := range documents {
		if d.Path == at {
			return slices.ContainsFunc(gjson.GetBytes(d.Body, "resources.#(namespaced==true)#.name").Array(), func(name gjson.Result) bool { return name.Str == gvr.Resource })
		}
	}
	return documents == nil
}

// Discover answers from a poll that began after the question, so that a caller
// who has just made a CRD finds it.
func (c *Catalog) Discover(s *exchange.Stream, request *protocol.Discover) error {
	c.mu.Lock()
	p := c.next
	c.mu.Unlock()
	select {
	case c.wanted <- struct{}{}:
	default:
	}
	select {
	case <-p.done:
	case <-s.Context().Done():
		return s.Context().Err()
	}
	if p.err != nil {
		return p.err
	}
	answer := &protocol.Documents{Sum: p.sum}
	if request.Have != nil {
		have, current := sets.New(*request.Have...), sets.KeySet(p.documents)
		answer.Drop = have.Difference(current).UnsortedList()
		for _, hash := range slices.Sorted(maps.Keys(current.Difference(have))) {
			answer.Put = append(answer.Put, p.documents[hash])
		}
	}
	frame := protocol.Encode(answer)
	if frame.Size() > protocol.MaxDownstream {
		return protocol.Unsupported.Because("the cluster's discovery documents are too large to copy")
	}
	s.SendEncoded(frame, nil)
	return nil
}
