package nodetest

import (
	"crypto/rand"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Pods describes the one resource of a Cluster.
var Pods = &protocol.Resource{Kind: "Pod", ListKind: "PodList", Namespaced: true, Fields: []protocol.Field{{Name: selector.NamespaceField}}}

// Pod returns a pod with about so many bytes of random data. Its UID is its key, which is namespace/name.
func Pod(key string, version uint64, size int) *record.Record {
	return labelledPod(key, version, size, 0)
}

func labelledPod(key string, version uint64, size, labels int) *record.Record {
	namespace, name, _ := strings.Cut(key, "/")
	var data strings.Builder
	for data.Len() < size {
		data.WriteString(rand.Text())
	}
	var labelled string
	if labels > 0 {
		members := make([]string, labels)
		for i := range members {
			members[i] = fmt.Sprintf(`"label-%d":%q`, i, strings.Repeat("v", 56))
		}
		labelled = `,"labels":{` + strings.Join(members, ",") + "}"
	}
	r, _ := record.Parse(fmt.Appendf(nil, `{"kind":"Pod","apiVersion":"v1","metadata":{"name":%q,"namespace":%q,"uid":%q,"resourceVersion":"%d"%s},"data":%q}`,
		name, namespace, key, version, labelled, data.String()))
	return r
}

// Scope returns the pods of a namespace, of a namespace/name, or with "" all of them.
func Scope(key string) *selector.Selector {
	namespace, name, named := strings.Cut(key, "/")
	scope := protocol.Scope{Version: "v1", Resource: "pods", Namespace: namespace}
	if named {
		scope.Fields = selector.NameField + "=" + name
	}
	s, _ := selector.Parse(scope)
	return s
}

// AllGrants lets anybody read anything.
type AllGrants struct{}

// For implements catalog.Grants, as do the other methods.
func (AllGrants) For(*selector.Selector) []byte { return []byte("grant") }

// Refused does nothing.
func (AllGrants) Refused([]byte, *selector.Selector, error) {}

// Unanswered does nothing.
func (AllGrants) Unanswered([]byte) {}

// Touches is always true.
func (AllGrants) Touches(*selector.Selector) bool { return true }

// Shrunk never signals.
func (AllGrants) Shrunk() <-chan struct{} { return nil }

// Revoked is empty.
func (AllGrants) Revoked() sets.Set[schema.GroupVersionResource] { return nil }

// Cluster is a cloud with pods. It catches views up by difference, and answers a forwarded request as a watch of the pods so far.
type Cluster struct {
	Uplink *uplink.Uplink
	// backlog is a time.Duration. The node asks for it with locks of its own held.
	backlog atomic.Int64

	mu      sync.Mutex
	session uint64
	version uint64
	pods    map[string]*record.Record
	events  []event
	views   map[uint64]*subscription
	sent    int
	silent  bool
	// unavailableUntil is when it takes subscriptions again.
	unavailableUntil time.Time
	// bookmark ends each forwarded watch, unless it is 0. Those from before compacted get 410.
	bookmark, compacted uint64
}

type event struct {
	kind watch.EventType
	pod  *record.Record
}

type subscription struct {
	*protocol.Subscribe
	matcher *selector.Matcher
	want    *protocol.Want
	live    bool
}

// NewCluster returns one at version 10 that the node is connected to.
func NewCluster() *Cluster {
	c := &Cluster{version: 10, pods: map[string]*record.Record{}, views: map[uint64]*subscription{}}
	c.Uplink = uplink.New(c.receive)
	c.Connect()
	return c
}

// Connect begins a connection, and greets the node as the present cloud does.
func (c *Cluster) Connect() {
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.views)
	c.session++
	c.Uplink.Handle(uplink.Inbound{State: &uplink.State{Session: c.session, Arrived: c.arrived}})
	c.send(protocol.NoticeStream, &protocol.ClusterState{Time: time.Now().UnixMilli()})
}

// Backlog dates what the cloud sends from now on so far back, as a busy link does.
func (c *Cluster) Backlog(d time.Duration) { c.backlog.Store(int64(d)) }

func (c *Cluster) arrived(uint64) time.Time { return time.Now().Add(-time.Duration(c.backlog.Load())) }

// Cut ends the connection.
func (c *Cluster) Cut() {
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.views)
	c.Uplink.Handle(uplink.Inbound{State: &uplink.State{}})
}

// Silence loses all that the cloud sends from now on.
func (c *Cluster) Silence() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.silent = true
}

// Unavailable ends the subscriptions, and refuses new ones for a while, as after a restart of the apiserver.
func (c *Cluster) Unavailable(d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unavailableUntil = time.Now().Add(d)
	for stream := range c.views {
		c.refuse(stream)
	}
}

// Stall tells each view that the cloud cannot follow it, while the cluster's version moves on without a change of a pod.
func (c *Cluster) Stall() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.version++
	c.bookmark = c.version
	for stream := range c.views {
		c.send(stream, &protocol.Unsynced{Cause: "the watch is stuck"})
	}
}

// Compact moves the cluster's version on, and forgets all that came before.
func (c *Cluster) Compact() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.version++
	c.bookmark, c.compacted = 0, c.version
}

// Stumble tells each view of a trouble that is over at once.
func (c *Cluster) Stumble() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for stream, view := range c.views {
		c.send(stream, &protocol.Unsynced{Cause: "the watch has broken"}, &protocol.Live{Version: c.version, Digest: record.Digest(c.podsOf(view))})
	}
}

func (c *Cluster) refuse(stream uint64) {
	delete(c.views, stream)
	c.send(stream, &protocol.Refusal{Reason: protocol.Unavailable, Message: "the apiserver is not ready"})
}

// Sent counts the objects that have gone to views.
func (c *Cluster) Sent() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.sent
}

// Put writes a pod of about a size, and returns its version.
func (c *Cluster) Put(key string, size int) uint64 { return c.PutLabelled(key, size, 0) }

// PutLabelled is Put for a pod with so many labels of about 70 bytes, from "label-0" on.
func (c *Cluster) PutLabelled(key string, size, labels int) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.version++
	e := event{watch.Modified, labelledPod(key, c.version, size, labels)}
	if c.pods[key] == nil {
		e.kind = watch.Added
	}
	c.pods[key] = e.pod
	c.tell(e)
	return c.version
}

// Delete removes a pod, and returns the version of that.
func (c *Cluster) Delete(key string) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.version++
	delete(c.pods, key)
	c.tell(event{watch.Deleted, Pod(key, c.version, 0)})
	return c.version
}

func (c *Cluster) tell(e event) {
	c.events = append(c.events, e)
	for stream, view := range c.views {
		if !view.live || !e.pod.In(view.matcher) {
			continue
		}
		c.sent++
		if e.kind == watch.Deleted {
			c.send(stream, &protocol.Remove{Key: e.pod.Key, Version: e.pod.Version})
		} else {
			c.send(stream, &protocol.Put{Object: view.formOf(e.pod).JSON})
		}
	}
}

func (c *Cluster) send(stream uint64, frames ...protocol.Frame) {
	if c.silent {
		return
	}
	for _, frame := range frames {
		c.Uplink.Handle(uplink.Inbound{Stream: stream, Frame: frame, Size: len(protocol.Encode(frame)), At: c.arrived(stream), Taken: func() {}})
	}
}

func (c *Cluster) podsOf(view *subscription) []*record.Record {
	pods := slices.DeleteFunc(slices.Collect(maps.Values(c.pods)), func(r *record.Record) bool { return !r.In(view.matcher) })
	for i, pod := range pods {
		pods[i] = view.formOf(pod)
	}
	record.Sort(pods)
	return pods
}

func (s *subscription) formOf(pod *record.Record) *record.Record {
	if s.Metadata {
		return pod.Metadata()
	}
	return pod
}

func (c *Cluster) receive(m uplink.Outbound) {
	if m.Frame == nil {
		return
	}
	frame, _ := protocol.Decode(m.Frame, protocol.MaxUpstream) // the node has just encoded it
	c.mu.Lock()
	defer c.mu.Unlock()
	view := c.views[m.Stream]
	switch f := frame.(type) {
	case *protocol.Subscribe:
		if time.Now().Before(c.unavailableUntil) {
			c.refuse(m.Stream)
			return
		}
		scope, _ := selector.Parse(f.Scope) // the node has parsed it
		view = &subscription{Subscribe: f}
		view.matcher, _ = scope.Bind(Pods)
		c.views[m.Stream] = view
		if f.Resource != Pods.Sum() {
			c.send(m.Stream, Pods)
		}
		c.send(m.Stream, &protocol.Snapshot{Compare: true, Runs: record.Outline(c.podsOf(view))})
	case *protocol.Request:
		c.replay(m.Stream, f.URI)
	case *protocol.Confirm:
		c.send(m.Stream, &protocol.Confirmed{Version: c.version})
	case *protocol.Cancel:
		delete(c.views, m.Stream)
	default:
		if view != nil {
			c.catchUp(m.Stream, view, frame)
		}
	}
}

func (c *Cluster) catchUp(stream uint64, view *subscription, frame protocol.Frame) {
	want, first := frame.(*protocol.Want)
	if first {
		view.want = want
	}
	pods := c.podsOf(view)
	if !view.live {
		missing, drop := record.Missing(pods, view.want)
		chunk, offer := &protocol.Chunk{}, &protocol.Offer{Objects: uint64(len(missing)), Total: uint64(len(pods))}
		for _, r := range missing {
			chunk.Objects = append(chunk.Objects, r.JSON)
			offer.Bytes += uint64(len(r.JSON))
		}
		offer.Cost = offer.Bytes
		if first && offer.Bytes >= uint64(view.OfferFrom)<<10 {
			c.send(stream, offer)
			return
		}
		c.sent += len(missing)
		c.send(stream, chunk, &protocol.Commit{Version: c.version, Digest: record.Digest(pods), Drop: drop})
	}
	view.live = true
	c.send(stream, &protocol.Live{Version: c.version, Digest: record.Digest(pods)})
}

func (c *Cluster) replay(stream uint64, uri string) {
	asked, _ := url.Parse(uri) // the node has made it
	from, _ := record.ParseVersion(asked.Query().Get("resourceVersion"))
	body := &protocol.Body{End: true}
	if from < c.compacted {
		c.send(stream, &protocol.Response{Status: http.StatusGone}, body)
		return
	}
	for _, e := range c.events {
		if e.pod.Version > from && (asked.Path == Scope("").Path() || asked.Path == Scope(e.pod.Namespace).Path()) {
			body.Data = fmt.Appendf(body.Data, "{\"type\":%q,\"object\":%s}\n", e.kind, e.pod.JSON)
		}
	}
	if c.bookmark != 0 {
		body.Data = fmt.Appendf(body.Data, `{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"%d"}}}`+"\n", c.bookmark)
	}
	c.send(stream, &protocol.Response{Status: http.StatusOK}, body)
}
