package nodestatus

import (
	"context"
	"encoding/json"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/coordination/v1"
)

const settingsAnnotation = "metarelay.io/settings"

// Settings are those of a replica's that `check` goes by. The replica's Lease has them.
type Settings struct {
	JoinCAFile    string   `json:"joinCAFile,omitempty"`
	ServingSigner string   `json:"servingSigner,omitempty"`
	Namespaces    []string `json:"namespaces,omitempty"`
	Resources     []string `json:"resources,omitempty"`
	Controllers   []string `json:"controllers,omitempty"`
}

func (s Settings) annotations() map[string]string {
	text, _ := json.Marshal(s) // plain fields only
	return map[string]string{settingsAnnotation: string(text)}
}

// Replica is what a replica's Lease says. It may have died since.
type Replica struct {
	Name    string
	Renewed time.Time
	// Lasts is the time within which it renews the Lease, if it runs.
	Lasts time.Duration
	// Settings is nil for a replica of the first release.
	Settings *Settings
}

// Replicas lists those that have a Lease.
func Replicas(ctx context.Context, leases typed.LeaseInterface) ([]Replica, error) {
	list, err := leases.List(ctx, metav1.ListOptions{LabelSelector: roleLabel + "=" + replicaRole})
	if err != nil {
		return nil, err
	}
	all := make([]Replica, len(list.Items))
	for i := range all {
		lease, r := &list.Items[i], &all[i]
		r.Name, r.Renewed, r.Lasts = replicaOf(lease)
		_ = json.Unmarshal([]byte(lease.Annotations[settingsAnnotation]), &r.Settings) // there may be none
	}
	return all, nil
}
