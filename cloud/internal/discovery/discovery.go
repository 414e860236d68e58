// Package discovery keeps a copy of the apiserver's discovery documents and
// version, and gives nodes the ones that they lack.
package discovery

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	pollEvery = 5 * time.Second
	// minSpacing bounds the rate of polls that nodes can cause.
	minSpacing = 100 * time.Millisecond
)

// Catalog is the current set of documents.
type Catalog struct {
	// Fixed.
	deliver func(exchange.Delivery)
	wanted  chan struct{}

	fetcher fetcher // owned by Run

	mu   sync.Mutex
	next *poll
	last error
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
	return &Catalog{fetcher: fetcher{cluster: c}, deliver: deliver, wanted: make(chan struct{}, 1), next: &poll{done: make(chan struct{})}}
}

// Run polls until ctx ends. Discovery cannot be watched.
func (c *Catalog) Run(ctx context.Context) error {
	var announced uint64
	for {
		c.mu.Lock()
		p := c.next
		c.next = &poll{done: make(chan struct{})}
		c.mu.Unlock()
		p.documents, p.err = c.fetcher.fetch(ctx)
		for hash := range p.documents {
			p.sum += hash
		}
		close(p.done)
		c.mu.Lock()
		if c.last = p.err; p.err == nil {
			c.documents = p.documents
		}
		c.mu.Unlock()
		if p.err != nil {
			klog.V(1).InfoS("Discovery failed", "err", p.err)
		} else if p.sum != announced {
			announced = p.sum
			c.deliver(exchange.Delivery{Everyone: true, Frame: protocol.Encode(&protocol.Documents{Sum: p.sum})})
		}
		select {
		case <-time.After(pollEvery):
		case <-c.wanted:
			time.Sleep(time.Until(c.fetcher.at.Add(minSpacing)))
		case <-ctx.Done():
			return nil
		}
	}
}

// Reachable returns the error of the last poll.
func (c *Catalog) Reachable() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.last
}

// Namespaced says whether a resource is known to have its objects in namespaces.
func (c *Catalog) Namespaced(gvr schema.GroupVersionResource) bool {
	at := "/apis/" + gvr.GroupVersion().String()
	if gvr.Group == "" {
		at = "/api/" + gvr.Version
	}
	c.mu.Lock()
	documents := c.documents
	c.mu.Unlock()
	for _, d := range documents {
		if d.Path == at {
			return slices.ContainsFunc(gjson.GetBytes(d.Body, "resources.#(namespaced==true)#.name").Array(), func(name gjson.Result) bool { return name.Str == gvr.Resource })
		}
	}
	return false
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
