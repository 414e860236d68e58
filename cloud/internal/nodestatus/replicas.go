package nodestatus

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

// renewals is how often a replica renews its Lease within the Lease's duration.
const renewals = 3

func leaseName(replica string) string {
	sum := sha256.Sum256([]byte(replica))
	return fmt.Sprintf("metarelay-replica-%x", sum[:8])
}

// announce keeps this replica's Lease until ctx ends, and then takes it away.
func (r *Recorder) announce(ctx context.Context, done func()) {
	// client-go would log an answer that the stop cuts short as an error. Real failures are logged below.
	ctx = cluster.Quiet(ctx)
	leases, name, failing := r.Cluster.Leases.Leases(r.Namespace), leaseName(r.Replica), false
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		limited, cancel := context.WithTimeout(ctx, r.LeaseDuration/renewals)
		defer cancel()
		now := metav1.NowMicro()
		_, err := leases.Patch(limited, name, types.MergePatchType, fmt.Appendf(nil, `{"spec":{"renewTime":%q}}`, now.UTC().Format(metav1.RFC3339Micro)), metav1.PatchOptions{})
		if apierrors.IsNotFound(err) {
			_, err = leases.Create(limited, &coordinationv1.Lease{
				ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{roleLabel: replicaRole}, Annotations: r.Settings.annotations()},
				Spec:       coordinationv1.LeaseSpec{HolderIdentity: &r.Replica, RenewTime: &now, LeaseDurationSeconds: new(int32(r.LeaseDuration.Seconds()))},
			}, metav1.CreateOptions{})
		}
		if err == nil {
			done()
		} else if !failing && ctx.Err() == nil {
			klog.ErrorS(err, "Cannot renew this replica's Lease; its nodes will be listed as offline")
		}
		failing = err != nil
	}, r.LeaseDuration/renewals)
	limited, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = leases.Delete(limited, name, metav1.DeleteOptions{}) // otherwise it expires
}

// sighting is when the leader, by its own clock, first saw a replica's Lease at a version.
type sighting struct {
	version string
	at      time.Time
}

// Lead removes dead replicas' Leases and records their nodes as offline, until ctx ends.
func (r *Recorder) Lead(ctx context.Context) error {
	// client-go would log an answer that the end of the term cuts short as an error.
	ctx = cluster.Quiet(ctx)
	seen := map[string]sighting{}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		all := r.cache.List()
		seen = r.removeDead(ctx, all, seen)
		r.release(ctx, all, seen)
	}, r.LeaseDuration/renewals)
	return nil
}

// removeDead returns the sightings of the replicas that are left.
func (r *Recorder) removeDead(ctx context.Context, all []*coordinationv1.Lease, before map[string]sighting) map[string]sighting {
	seen := map[string]sighting{}
	for _, lease := range all {
		replica, _, lasts := replicaOf(lease)
		if replica == "" {
			continue
		}
		if seen[replica] = before[replica]; seen[replica].version != lease.ResourceVersion {
			seen[replica] = sighting{lease.ResourceVersion, time.Now()}
		}
		unchanged := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &lease.ResourceVersion}}
		if time.Since(seen[replica].at) > lasts && r.leases.Delete(ctx, lease.Name, unchanged) == nil {
			klog.InfoS("A replica is dead", "replica", replica)
			delete(seen, replica)
		}
	}
	return seen
}

func (r *Recorder) release(ctx context.Context, all []*coordinationv1.Lease, alive map[string]sighting) {
	for _, lease := range all {
		s := statusOf(lease)
		if _, lives := alive[s.Replica]; lives || s.Replica == "" {
			continue
		}
		// A large fleet takes a while, in which its nodes find other replicas.
		if now := r.cache.Get(lease.Name); now != nil && now.ResourceVersion == lease.ResourceVersion && r.cache.Get(leaseName(s.Replica)) == nil {
			_ = r.write(ctx, lease, s.offline(time.Now())) // the next round tries again
		}
	}
}
