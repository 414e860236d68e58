// Package discovery keeps the node's copy of the apiserver's discovery documents,
// its version and its token keys. It is complete before anyone has asked for it.
package discovery

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	retryPause = 2 * time.Second
	// refreshWait is how long a read waits to learn whether the copy is current.
	refreshWait = time.Second
	// arrivalWait is how long a read waits for the copy to get a document that the apiserver has.
	arrivalWait = 10 * time.Second
)

// Cache is the copy.
type Cache struct {
	// Fixed.
	store  *store.Store
	uplink *uplink.Uplink
	wanted chan struct{}

	mu        sync.Mutex
	documents map[uint64]protocol.Document
	byPath    map[pathKey][]byte
	sum       uint64
	next      *refresh
}

type pathKey struct{ path, contentType string }

type refresh struct {
	done chan struct{}
	err  error
}

// New loads the stored copy.
func New(s *store.Store, u *uplink.Uplink) *Cache {
	c := &Cache{store: s, uplink: u, wanted: make(chan struct{}, 1), documents: map[uint64]protocol.Document{}, next: &refresh{done: make(chan struct{})}}
	for key, text := range s.Entries(store.Documents) {
		var d stored
		if json.Unmarshal(text, &d) == nil && key == keyOf(d.document().Hash()) {
			c.documents[d.document().Hash()] = d.document()
		} else {
			s.Save(store.Documents, map[string][]byte{key: nil})
		}
	}
	c.index()
	return c
}

type stored struct {
	Path        string `json:"path"`
	ContentType string `json:"contentType"`
	Body        string `json:"body"`
}

func (d stored) document() protocol.Document {
	return protocol.Document{Path: d.Path, ContentType: d.ContentType, Body: []byte(d.Body)}
}

func keyOf(hash uint64) string { return strconv.FormatUint(hash, 16) }

func (c *Cache) index() {
	c.byPath, c.sum = map[pathKey][]byte{}, 0
	for hash, d := range c.documents {
		c.byPath[pathKey{d.Path, d.ContentType}] = d.Body
		c.sum += hash
	}
}

// Get returns a document, or nil.
func (c *Cache) Get(path, contentType string) []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byPath[pathKey{path, contentType}]
}

// Lists says whether the cluster has a group version, whether or not the copy has its document.
func (c *Cache) Lists(groupVersion string) bool {
	listed := gjson.GetBytes(c.Get("/apis", runtime.ContentTypeJSON), "groups.#.versions.#.groupVersion|@flatten").Array()
	return slices.ContainsFunc(listed, func(r gjson.Result) bool { return r.Str == groupVersion })
}

// Empty says whether the node has no copy.
func (c *Cache) Empty() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.documents) == 0
}

// Refresh has the copy compared with the cluster, and waits briefly for that. With
// no copy, it waits for as long as the link lives.
func (c *Cache) Refresh(ctx context.Context) error {
	if !c.uplink.OnlineOrStarting() {
		return uplink.ErrOffline
	}
	c.mu.Lock()
	r := c.next
	c.mu.Unlock()
	select {
	case c.wanted <- struct{}{}:
	default:
	}
	ctx, done := c.uplink.Guard(ctx, 0)
	defer done()
	if !c.Empty() {
		ctx, done = context.WithTimeout(ctx, refreshWait)
		defer done()
	}
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Await refreshes the copy until it has a document, a refresh fails, or arrivalWait is over.
func (c *Cache) Await(ctx context.Context, path string) {
	ctx, cancel := context.WithTimeout(ctx, arrivalWait)
	defer cancel()
	for ctx.Err() == nil && c.Get(path, runtime.ContentTypeJSON) == nil {
		if err := c.Refresh(ctx); err != nil && !errors.Is(err, context.DeadlineExceeded) {
			return
		}
	}
}

// Run refreshes the copy on each connection, on the cloud's notice and for readers, until ctx ends.
func (c *Cache) Run(ctx context.Context) error {
	for c.uplink.AwaitOnline(ctx) == nil {
		_, changed := c.uplink.State()
		_, announced := c.uplink.Documents.Latest()
		select {
		case <-c.wanted:
		default:
		}
		c.mu.Lock()
		r := c.next
		c.next = &refresh{done: make(chan struct{})}
		c.mu.Unlock()
		r.err = c.fetch(ctx)
		close(r.done)
		var retry <-chan time.Time
		if r.err != nil {
			klog.V(1).InfoS("Cannot refresh discovery", "cause", r.err.Error())
			retry = time.After(retryPause)
		}
		c.awaitReason(ctx, changed, announced, retry)
	}
	return nil
}

func (c *Cache) awaitReason(ctx context.Context, changed, announced <-chan struct{}, retry <-chan time.Time) {
	for {
		select {
		case <-announced:
			var notice *protocol.Documents
			notice, announced = c.uplink.Documents.Latest()
			if notice.Sum == c.sum {
				continue
			}
		case <-ctx.Done():
		case <-changed:
		case <-retry:
		case <-c.wanted:
		}
		return
	}
}

// fetch needs no lock to read: nothing else changes the documents.
func (c *Cache) fetch(ctx context.Context) error {
	request := &protocol.Discover{}
	if len(c.documents) > 0 {
		answer, err := uplink.Call[*protocol.Documents](ctx, c.uplink, request)
		if err != nil || answer.Sum == c.sum {
			return err
		}
	}
	have := make(protocol.Hashes, 0, len(c.documents))
	for hash := range c.documents {
		have = append(have, hash)
	}
	request.Have = &have
	answer, err := uplink.Call[*protocol.Documents](ctx, c.uplink, request)
	if err != nil {
		return err
	}
	changes := map[string][]byte{}
	for _, hash := range answer.Drop {
		changes[keyOf(hash)] = nil
	}
	for _, d := range answer.Put {
		if changes[keyOf(d.Hash())], err = json.Marshal(stored{d.Path, d.ContentType, string(d.Body)}); err != nil {
			return err
		}
	}
	c.store.Save(store.Documents, changes)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, hash := range answer.Drop {
		delete(c.documents, hash)
	}
	for _, d := range answer.Put {
		c.documents[d.Hash()] = d
	}
	c.index()
	return nil
}
