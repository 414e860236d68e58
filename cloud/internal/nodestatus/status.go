// Package nodestatus records in the cluster which replica each node is linked to,
// and what the node says of itself. A node's record is written only when it
// changes. What tells that it still holds is one Lease per replica.
package nodestatus

import (
	"context"
	"encoding/json"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/metarelay/metarelay/cloud/internal/hub"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// A node's record is an annotation on a Lease that nobody holds. ConfigMaps and
// Secrets would send each change to every node that watches those in all namespaces.
const (
	roleLabel        = "metarelay.io/role"
	nodeRole         = "node"
	replicaRole      = "replica"
	statusAnnotation = "metarelay.io/status"
)

// Status is a node's record.
type Status struct {
	Node string `json:"node"`
	// Replica is empty while the node is offline.
	Replica string `json:"replica,omitempty"`
	// Since is when the link came up, or was found to be gone.
	Since              time.Time `json:"since"`
	CertificateExpires time.Time `json:"certificateExpires"`
	protocol.NodeStatus
	hub.Machine
	Rival hub.Rival `json:"rival,omitzero"`
}

// statusOf returns the zero Status for a Lease that has none.
func statusOf(lease *coordinationv1.Lease) (s Status) {
	if lease == nil || lease.Labels[roleLabel] != nodeRole || json.Unmarshal([]byte(lease.Annotations[statusAnnotation]), &s) != nil {
		return Status{}
	}
	return s
}

func (s Status) encode() string {
	s.Since, s.CertificateExpires = s.Since.UTC(), s.CertificateExpires.UTC()
	s.Rival.At = s.Rival.At.UTC()
	text, _ := json.Marshal(s) // plain fields only
	return string(text)
}

func (s Status) offline(since time.Time) Status {
	s.Replica, s.Since = "", since
	return s
}

// replicaOf returns "" for a Lease that is no replica's.
func replicaOf(lease *coordinationv1.Lease) (replica string, renewed time.Time, lasts time.Duration) {
	spec := lease.Spec
	if lease.Labels[roleLabel] != replicaRole || spec.HolderIdentity == nil || spec.RenewTime == nil || spec.LeaseDurationSeconds == nil {
		return "", time.Time{}, 0
	}
	return *spec.HolderIdentity, spec.RenewTime.Time, time.Duration(*spec.LeaseDurationSeconds) * time.Second
}

// List returns the records by node. A dead replica's nodes are offline, even if no leader is left to record that.
func List(ctx context.Context, leases typed.LeaseInterface) (map[string]Status, error) {
	list, err := leases.List(ctx, metav1.ListOptions{LabelSelector: roleLabel})
	if err != nil {
		return nil, err
	}
	alive, lastSign := map[string]bool{}, map[string]time.Time{}
	for i := range list.Items {
		replica, renewed, lasts := replicaOf(&list.Items[i])
		alive[replica], lastSign[replica] = time.Since(renewed) < lasts, renewed
	}
	records := map[string]Status{}
	for i := range list.Items {
		s := statusOf(&list.Items[i])
		if s.Replica != "" && !alive[s.Replica] {
			s = s.offline(lastSign[s.Replica])
		}
		if s.Node != "" {
			records[s.Node] = s
		}
	}
	return records, nil
}
