package nodestatus

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/hub"
	"github.com/metarelay/metarelay/internal/limit"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	writers = 4
	// settleTime lets a connection and the node's first report share one write.
	settleTime = 300 * time.Millisecond
	// A node whose link flaps, or whose views come and go, gets a burst of writes and then one in so long.
	linkEvery, linkBurst     = 30 * time.Second, 20
	reportEvery, reportBurst = 10 * time.Minute, 10
	// rateShare is the part of --kube-api-qps that records may take from nodes that are catching up.
	rateShare = 0.25
)

// Options are a recorder's parts and settings.
type Options struct {
	Cluster            *cluster.Cluster
	Hub                *hub.Hub
	Namespace, Replica string
	// LeaseDuration is the silence after which this replica counts as dead.
	LeaseDuration time.Duration
	Settings      Settings
}

// Recorder keeps the records of one replica's nodes.
type Recorder struct {
	// Fixed.
	Options
	leases                   typed.LeaseInterface
	cache                    *cluster.Cache[*coordinationv1.Lease]
	queue                    workqueue.TypedRateLimitingInterface[string]
	pace                     *rate.Limiter
	linkWrites, reportWrites *limit.PerClient

	mu      sync.Mutex
	reports map[string]protocol.NodeStatus
}

// NewRecorder returns a recorder that hears of the hub's links.
func NewRecorder(options Options) *Recorder {
	leases := options.Cluster.Typed.CoordinationV1().Leases(options.Namespace)
	r := &Recorder{
		Options: options, leases: leases, cache: cluster.NewCache[*coordinationv1.Lease](leases, roleLabel), reports: map[string]protocol.NodeStatus{},
		queue:      workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](100*time.Millisecond, linkEvery)),
		pace:       rate.NewLimiter(rate.Limit(options.Cluster.Config.RateLimiter.QPS()*rateShare), 1),
		linkWrites: limit.NewPerClient(rate.Every(linkEvery), linkBurst), reportWrites: limit.NewPerClient(rate.Every(reportEvery), reportBurst),
	}
	options.Hub.OnChange(func(node string) { r.queue.AddAfter(node, settleTime) })
	options.Hub.OnContest(r.linkedElsewhere)
	return r
}

// Handle takes a node's report.
func (r *Recorder) Handle(_ context.Context, node string, content []byte) {
	var report protocol.NodeStatus
	if json.Unmarshal(content, &report) != nil {
		return
	}
	report.Version = fmt.Sprintf("%.64s", report.Version)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reports[node] = report
	r.queue.AddAfter(node, settleTime)
}

// Run keeps this replica's Lease and its nodes' records until ctx ends.
func (r *Recorder) Run(ctx context.Context) error {
	var jobs sync.WaitGroup
	defer jobs.Wait()
	defer r.queue.ShutDown()
	// Another replica, or the leader, may have written over a record of this one's.
	look := func(lease *coordinationv1.Lease) {
		if node := statusOf(lease).Node; node != "" {
			r.queue.Add(node)
		}
	}
	// A restore of the cluster may have taken records away.
	lookAtAll := func(_, _ map[string]*coordinationv1.Lease) {
		for _, node := range r.Hub.Nodes() {
			r.queue.AddAfter(node, settleTime)
		}
	}
	jobs.Go(func() { r.cache.Run(ctx, cluster.Handlers[*coordinationv1.Lease]{Changed: look, Relisted: lookAtAll}) })
	announced := make(chan struct{})
	jobs.Go(func() { r.announce(ctx, sync.OnceFunc(func() { close(announced) })) })
	select {
	case <-announced:
	case <-ctx.Done():
	}
	if r.cache.AwaitSync(ctx) {
		for range writers {
			jobs.Go(func() { r.work(ctx) })
		}
	}
	<-ctx.Done()
	return nil
}

func (r *Recorder) work(ctx context.Context) {
	for node, over := r.queue.Get(); !over; node, over = r.queue.Get() {
		if err := r.record(ctx, node); err != nil && ctx.Err() == nil {
			klog.V(1).InfoS("Cannot record a node's status yet", "node", node, "cause", err.Error())
			r.queue.AddRateLimited(node)
		} else {
			r.queue.Forget(node)
		}
		r.queue.Done(node)
	}
}

// wanted is what this replica has to say of a node, given what is stored.
func (r *Recorder) wanted(node string, stored Status) Status {
	link, linked := r.Hub.Link(node)
	report := r.reportOf(node, linked, stored)
	want := stored
	switch {
	case !linked && stored.Replica == r.Replica:
		want = stored.offline(time.Now())
	case !linked:
	case r.yields(node, link, stored):
		return stored
	default:
		want = Status{Node: node, Replica: r.Replica, Since: link.Since, CertificateExpires: link.CertificateExpires, NodeStatus: report, Machine: link.Machine}
	}
	if want.Node == "" {
		return want
	}
	want.Rival = r.rivalOf(node, stored)
	if want.Rival.Is(want.Machine) {
		want.Rival = hub.Rival{}
	}
	return want
}

// reportOf forgets the report of a node that has gone.
func (r *Recorder) reportOf(node string, linked bool, stored Status) protocol.NodeStatus {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !linked {
		delete(r.reports, node)
	}
	if report, reported := r.reports[node]; reported {
		return report
	}
	return stored.NodeStatus
}

func (r *Recorder) record(ctx context.Context, node string) error {
	lease := r.cache.Get(authority.ObjectName(node))
	stored := statusOf(lease)
	want := r.wanted(node, stored)
	if want.encode() == stored.encode() {
		return nil
	}
	bucket := r.linkWrites.For(node)
	if want.Replica == stored.Replica && want.Since.Equal(stored.Since) && want.Rival.At.Equal(stored.Rival.At) {
		bucket = r.reportWrites.For(node)
	}
	if turn := bucket.Reserve(); turn.Delay() > 0 {
		r.queue.AddAfter(node, turn.Delay())
		turn.Cancel()
		return nil
	}
	return r.write(ctx, lease, want)
}

// write fails if the Lease is no longer as it was read.
func (r *Recorder) write(ctx context.Context, read *coordinationv1.Lease, s Status) error {
	if err := r.pace.Wait(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
	defer cancel()
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
		Name: authority.ObjectName(s.Node), Labels: map[string]string{roleLabel: nodeRole}, Annotations: map[string]string{statusAnnotation: s.encode()},
	}}
	var err error
	if read != nil {
		lease.ResourceVersion = read.ResourceVersion
		_, err = r.leases.Update(ctx, lease, metav1.UpdateOptions{})
	}
	if read == nil || apierrors.IsNotFound(err) {
		lease.ResourceVersion = ""
		_, err = r.leases.Create(ctx, lease, metav1.CreateOptions{})
	}
	return err
}
