// Package pods knows the node's own pods as its kubelet sees them, which in an outage the cluster does not.
//
// The kubelet tells each change in a status patch, and repeats a patch that was refused. So the edge only listens.
package pods

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	kubejson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// kubeletGoneAfter is many renewals of its Lease. After that it is taken to talk to the apiserver itself.
	kubeletGoneAfter = 2 * time.Minute
	// LoadWait is how long after the start a caller waits for what is on the node's disk or on its way.
	LoadWait = 10 * time.Second
)

// Reader is how the table reads the cluster's copy of the pods.
type Reader interface {
	List(ctx context.Context, scope *selector.Selector, visit func(json []byte)) (uint64, error)
	Follow(ctx context.Context, scope *selector.Selector, table nodeclient.Table)
}

// State is the node's pods at one time, by namespace and name.
type State struct {
	Pods []*Pod
	// Loaded is false until the node has its pods.
	Loaded bool
	// Replaced is closed when there is a later state.
	Replaced chan struct{}
}

// Find returns nil if no pod has the UID.
func (s *State) Find(uid string) *Pod {
	if i := slices.IndexFunc(s.Pods, func(p *Pod) bool { return p.UID == uid }); i >= 0 {
		return s.Pods[i]
	}
	return nil
}

// Table holds the pods and the kubelet's reports.
type Table struct {
	// Fixed.
	node    string
	store   *store.Store
	started time.Time

	state atomic.Pointer[State]
	// kubeletCalls counts the kubelet's requests.
	kubeletCalls atomic.Uint64

	// mu is held while reports are stored, so that the disk has them in order.
	mu sync.Mutex
	// cluster is nil until the node has its pods. All are by UID.
	cluster map[string]Pod
	reports map[string]report
	stored  map[string][]byte
	graces  map[string]*grace
}

// Load returns a table with the stored reports, and no pods yet.
func Load(node string, s *store.Store) *Table {
	t := &Table{node: node, store: s, started: time.Now(), reports: map[string]report{}, graces: map[string]*grace{}, stored: s.Entries(store.PodReports)}
	for uid, text := range t.stored {
		var r report
		_ = json.Unmarshal(text, &r) // the kubelet says it again
		t.reports[uid] = r
	}
	t.state.Store(&State{Replaced: make(chan struct{})})
	return t
}

// Current returns the present state.
func (t *Table) Current() *State { return t.state.Load() }

// Loaded is Current, but waits for the pods just after the start.
func (t *Table) Loaded() *State {
	s := t.Current()
	if !s.Loaded {
		select {
		case <-s.Replaced:
		case <-time.After(time.Until(t.started.Add(LoadWait))):
		}
	}
	return t.Current()
}

// scope is that of the node's pods or, with a name, of one of them.
func (t *Table) scope(namespace, name string) (*selector.Selector, error) {
	terms := fields.Set{selector.NodeField: t.node}
	if name != "" {
		terms[selector.NameField] = name
	}
	return selector.Parse(protocol.Scope{Version: "v1", Resource: "pods", Namespace: namespace, Fields: terms.AsSelector().String()})
}

// Run follows the pods until ctx ends. online says whether the cluster's copy is current.
func (t *Table) Run(ctx context.Context, from Reader, online func() bool) error {
	scope, err := t.scope("", "")
	if err != nil {
		return err
	}
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() { from.Follow(ctx, scope, &follower{table: t}) })
	for {
		calls := t.kubeletCalls.Load()
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(kubeletGoneAfter):
		}
		if calls == t.kubeletCalls.Load() && online() {
			t.forgetStatuses()
		}
	}
}

// KubeletCalled hears of each request of the kubelet's.
func (t *Table) KubeletCalled() { t.kubeletCalls.Add(1) }

// Report takes a status patch before it is forwarded. settle must then hear whether the cluster has taken it.
// premature says that it calls a pod unready which the kubelet has yet to probe.
func (t *Table) Report(ctx context.Context, from Reader, namespace, name string, patch []byte) (settle func(taken bool), premature bool) {
	// The table's own copy may be a moment older than the one that the kubelet has just read.
	var cluster []byte
	scope, err := t.scope(namespace, name)
	if err == nil {
		_, err = from.List(ctx, scope, func(json []byte) { cluster = json })
	}
	if err != nil || cluster == nil {
		return func(bool) {}, false
	}
	uid := gjson.GetBytes(cluster, "metadata.uid").Str
	t.mu.Lock()
	defer t.mu.Unlock()
	next, err := t.reports[uid].after(cluster, patch)
	if err != nil {
		klog.V(1).InfoS("Cannot read a status patch of the kubelet's", "namespace", namespace, "pod", name)
		return func(bool) {}, false
	}
	t.reports[uid] = next
	t.publish()
	return func(taken bool) { t.settle(uid, taken) }, t.graces[uid].excuses(next.over(t.cluster[uid]))
}

func (t *Table) settle(uid string, taken bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.reports[uid]
	if taken {
		r.Status = nil
	}
	if t.save(uid, r) {
		// A pod that has run must find all that it needs after a power cut.
		t.store.SyncSoon()
	}
}

// save says whether it had to write. The caller holds mu.
func (t *Table) save(uid string, r report) bool {
	var text []byte
	if r.Status != nil || r.Started != nil {
		text, _ = json.Marshal(r) //nolint:errchkjson // plain fields only
	}
	if bytes.Equal(text, t.stored[uid]) {
		return false
	}
	t.stored[uid] = text
	if text == nil {
		delete(t.stored, uid)
	}
	t.store.Save(store.PodReports, map[string][]byte{uid: text})
	return true
}

func (t *Table) forgetStatuses() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for uid, r := range t.reports {
		r.Status = nil
		t.reports[uid] = r
		t.save(uid, r)
	}
	t.publish()
}

// replace takes the cluster's next state.
func (t *Table) replace(cluster map[string]Pod) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for uid := range t.reports {
		_, is := cluster[uid]
		_, was := t.cluster[uid]
		// A report may come just before its pod does.
		if !is && (was || t.stored[uid] != nil && t.cluster == nil) {
			delete(t.reports, uid)
			t.save(uid, report{})
		}
	}
	t.cluster = cluster
	t.publish()
}

// publish needs mu held.
func (t *Table) publish() {
	if t.cluster == nil {
		return
	}
	next := &State{Loaded: true, Replaced: make(chan struct{})}
	for uid, cluster := range t.cluster {
		pod := t.reports[uid].over(cluster)
		pod.Ready = pod.Ready || t.graces[uid].excuses(pod)
		next.Pods = append(next.Pods, pod)
	}
	slices.SortFunc(next.Pods, func(a, b *Pod) int { return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name)) })
	close(t.state.Swap(next).Replaced)
}

// follower gathers the cluster's next state. It implements nodeclient.Table.
type follower struct {
	table *Table
	byUID map[string]Pod
}

func (f *follower) Clear()   { f.byUID = map[string]Pod{} }
func (f *follower) Publish() { f.table.replace(maps.Clone(f.byUID)) }

func (f *follower) Remove(json []byte) { delete(f.byUID, gjson.GetBytes(json, "metadata.uid").Str) }

func (f *follower) Put(json []byte) {
	var pod corev1.Pod
	if err := kubejson.Unmarshal(json, &pod); err != nil {
		klog.ErrorS(nil, "Cannot read a pod of this node", "pod", gjson.GetBytes(json, "metadata.name").Str)
		return
	}
	f.byUID[string(pod.UID)] = podOf(&pod)
}
