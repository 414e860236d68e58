package dynamiccontroller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/cloud/internal/sites"
	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const idleTime = time.Minute

var secretsGVR = schema.GroupVersionResource{Version: "v1", Resource: "secrets"}

func TestMain(m *testing.M) {
	klog.SetLogger(klog.Logger{})
	// What the codec makes on first use must not belong to one test's bubble.
	must(protocol.Decode(protocol.Encode(&protocol.Put{Object: make([]byte, 1000)}), protocol.MaxDownstream))
	os.Exit(m.Run())
}

// failer is what testing.T and rapid.T have in common.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

// rig is a center between a model apiserver and model nodes, in virtual time.
type rig struct {
	t        failer
	api      *apiserver
	center   *HandlerCenter
	registry *prometheus.Registry
	streams  *exchange.Exchange

	mu    sync.Mutex
	views []*view
}

func inBubble(t *testing.T, test func(*rig)) {
	bubble.Test(t, func(t *testing.T) { withRig(t, test) })
}

// withRig needs a bubble, which fails on any goroutine that is left.
func withRig(t failer, test func(*rig)) {
	// Two collections empty the codec's pool of compressors, whose channels must not pass between bubbles.
	runtime.GC()
	runtime.GC()
	r := &rig{t: t, api: newAPIServer(), registry: prometheus.NewRegistry()}
	kube := must(cluster.New(&rest.Config{Host: "http://apiserver", Transport: r.api}, 200, 400))
	topology := sites.New(kube, reach.Limits{})
	r.center = NewHandlerCenter(kube, reach.Limits{}, topology, r.deliver, idleTime, r.registry)
	r.streams = exchange.New(r.deliver, func(s *exchange.Stream, opening protocol.Frame) error {
		request, _ := opening.(*protocol.Subscribe)
		return r.center.Subscribe(s, request, must(selector.Parse(request.Scope)))
	}, func(protocol.Reason) {})
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() { _ = r.streams.Run(ctx) })
	running.Go(func() { _ = r.center.Run(ctx) })
	running.Go(func() { _ = topology.Run(ctx) })
	test(r)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, v := range r.views {
		if v.broken != nil {
			t.Fatalf("%+v: %v, after %q", v.request.Scope, v.broken, v.frames)
		}
	}
}

// pass lets time pass, and all come to rest.
func (*rig) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (r *rig) deliver(d exchange.Delivery) {
	frame := must(protocol.Decode(d.Frame, protocol.MaxDownstream))
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, to := range d.To {
		if v := r.views[to.Session]; v.address == to && v.open {
			v.broken = errors.Join(v.broken, v.take(frame))
		}
	}
	if d.Sent != nil {
		close(d.Sent)
	}
}

// view is a node's end of a subscription. It checks each state that it reaches against the apiserver's history.
type view struct {
	rig     *rig
	address exchange.Address
	request protocol.Subscribe
	// declines has it refuse offers, and reread leaves out the check, as the history reads differently.
	declines, reread bool

	// Under the rig's mutex.
	open, live      bool
	version         uint64
	objects, staged map[string]*record.Record
	frames          []string
	unsynced        *protocol.Unsynced
	refusal         *protocol.Refusal
	broken          error
}

func (r *rig) newView(labels, fields string) *view {
	r.mu.Lock()
	defer r.mu.Unlock()
	v := &view{rig: r, address: exchange.Address{Session: uint64(len(r.views))}, objects: map[string]*record.Record{}}
	v.request = protocol.Subscribe{Scope: protocol.Scope{Version: "v1", Resource: "secrets", Namespace: "n", Labels: labels, Fields: fields}, Patient: true, OfferFrom: 1024}
	r.views = append(r.views, v)
	return v
}

func (r *rig) named(name string) *view { return r.newView("", "metadata.name="+name) }

func (v *view) subscribe() *view {
	v.rig.mu.Lock()
	defer v.rig.mu.Unlock()
	v.resubscribe()
	return v
}

func (v *view) resubscribe() {
	v.send(&protocol.Cancel{})
	v.address.Stream++
	v.open, v.live, v.refusal, v.unsynced = true, false, nil, nil
	request := v.request
	request.Version, request.Digest, request.Compare = v.version, record.Digest(v.records()), len(v.objects) > 0
	v.rig.streams.Handle(exchange.Upstream{From: v.address, Opens: true, Frame: &request})
}

func (v *view) close() {
	v.rig.mu.Lock()
	defer v.rig.mu.Unlock()
	v.open, v.live = false, false
	v.send(&protocol.Cancel{})
}

func (v *view) send(f protocol.Frame) {
	v.rig.streams.Handle(exchange.Upstream{From: v.address, Frame: f})
}

func (v *view) records() []*record.Record {
	records := slices.Collect(maps.Values(v.objects))
	record.Sort(records)
	return records
}

func (v *view) take(frame protocol.Frame) error {
	v.frames = append(v.frames, strings.TrimPrefix(fmt.Sprintf("%T", frame), "*protocol."))
	switch f := frame.(type) {
	case *protocol.Snapshot:
		v.onSnapshot(f)
	case *protocol.Offer:
		v.send(map[bool]protocol.Frame{false: &protocol.Accept{}, true: &protocol.Cancel{}}[v.declines])
	case *protocol.Chunk:
		for _, json := range f.Objects {
			r := must(record.Parse(json))
			v.staged[r.Key] = r
		}
	case *protocol.Commit:
		if v.staged != nil {
			v.objects, v.staged = v.staged, nil
		}
		maps.DeleteFunc(v.objects, func(_ string, r *record.Record) bool { return slices.Contains(f.Drop, r.Digest.Hash()) })
		return v.reachWith(f.Version, f.Digest)
	case *protocol.Put:
		return v.put(f.Object)
	case *protocol.Patch:
		return v.put(must(protocol.Apply(v.objects[f.Key].JSON, f.Delta)))
	case *protocol.Remove:
		delete(v.objects, f.Key)
		return v.reach(f.Version)
	case *protocol.Progress:
		return v.reach(f.Version)
	case *protocol.Live:
		v.live, v.unsynced = true, nil
		return v.reachWith(f.Version, f.Digest)
	case *protocol.Unsynced:
		v.unsynced, v.staged = f, nil
	case *protocol.Refusal:
		v.open, v.live, v.refusal, v.staged = false, false, f, nil
		if f.Reason == protocol.Interrupted {
			v.resubscribe()
		}
	}
	return nil
}

func (v *view) onSnapshot(s *protocol.Snapshot) {
	v.staged, v.unsynced = maps.Clone(v.objects), nil
	if !s.Compare {
		return
	}
	v.send(record.Want(func(yield func(string, protocol.Digest) bool) {
		_ = slices.ContainsFunc(v.records(), func(r *record.Record) bool { return !yield(r.Fingerprint()) })
	}, s.Runs))
}

func (v *view) put(json []byte) error {
	r := must(record.Parse(json))
	v.objects[r.Key] = r
	return v.reach(r.Version)
}

func (v *view) reachWith(version uint64, digest protocol.Digest) error {
	if digest != record.Digest(v.records()) {
		return fmt.Errorf("the digests differ at %d", version)
	}
	return v.reach(version)
}

func (v *view) reach(version uint64) error {
	if version < v.version {
		return fmt.Errorf("it goes back from %d to %d", v.version, version)
	}
	v.version = version
	if !v.reread && !v.hasStateAt(version) {
		return fmt.Errorf("the cluster had another state at %d", version)
	}
	return nil
}

func (v *view) hasStateAt(version uint64) bool {
	api := v.rig.api
	api.mu.Lock()
	defer api.mu.Unlock()
	want := api.selected(v.request.Scope, min(version, api.version))
	for i := 0; i < len(want) && v.request.Metadata; i++ {
		want[i] = want[i].Metadata()
	}
	return record.Digest(want) == record.Digest(v.records())
}

// expectCurrent checks that the view is live with the present state.
func (v *view) expectCurrent() {
	v.rig.t.Helper()
	v.rig.mu.Lock()
	defer v.rig.mu.Unlock()
	if !v.live || !v.hasStateAt(1<<63) {
		v.rig.t.Fatalf("%+v is live: %t, at %d, after %q; refusal %v, unsynced %v", v.request.Scope, v.live, v.version, v.frames, v.refusal, v.unsynced)
	}
}

// expectFrames checks the frames since the last call.
func (v *view) expectFrames(want string) {
	v.rig.t.Helper()
	v.rig.mu.Lock()
	defer v.rig.mu.Unlock()
	got := strings.Join(slices.DeleteFunc(v.frames, func(name string) bool { return name == "Resource" }), " ")
	if v.frames = nil; got != want {
		v.rig.t.Fatalf("%+v has had %q, want %q", v.request.Scope, got, want)
	}
}

func (v *view) told() (*protocol.Unsynced, *protocol.Refusal) {
	v.rig.mu.Lock()
	defer v.rig.mu.Unlock()
	return v.unsynced, v.refusal
}

// expectKept checks which objects have a body, in the present or in the history.
func (r *rig) expectKept(want string) {
	r.t.Helper()
	h, names := r.center.readyHandler(collection.Target{GVR: secretsGVR}), map[string]bool{}
	err := h.do(func() {
		entries := slices.Collect(maps.Values(h.objects.byKey))
		for _, e := range h.history.events {
			entries = append(entries, e.old, e.new)
		}
		for _, e := range entries {
			if e.keptBytes() > 0 {
				names[strings.TrimPrefix(e.key, "n/")+map[bool]string{false: "(metadata)"}[e.has(wholeObjects)]] = true
			}
		}
	})
	if got := strings.Join(slices.Sorted(maps.Keys(names)), " "); got != want || err != nil {
		r.t.Fatalf("the bodies of %.200q are kept, want %q (%v)", got, want, err)
	}
}

// metric sums a counter's or a gauge's series, and returns their label values too.
func (r *rig) metric(name string) (sum float64, labels []string) {
	for _, family := range must(r.registry.Gather()) {
		if family.GetName() != "metarelay_cloud_"+name {
			continue
		}
		for _, m := range family.GetMetric() {
			sum += m.GetCounter().GetValue() + m.GetGauge().GetValue()
			for _, label := range m.GetLabel() {
				labels = append(labels, label.GetValue())
			}
		}
	}
	return sum, labels
}

func (r *rig) expectMetric(name string, want float64, labels ...string) {
	r.t.Helper()
	if got, with := r.metric(name); got != want || !slices.Equal(with, labels) {
		r.t.Fatalf("%s is %v with %q, want %v with %q", name, got, with, want, labels)
	}
}
