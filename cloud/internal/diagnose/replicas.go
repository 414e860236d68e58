package diagnose

import (
	"context"
	"fmt"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/nodestatus"
)

func (i *installation) tryReplicas(ctx context.Context, wait time.Duration) {
	if i.controllers.Off(controllers.NodeStatus) != nil {
		i.Skip("replicas", "they keep no Leases, by their --controllers")
		return
	}
	alive, err := i.countReplicas(ctx)
	for deadline := time.Now().Add(wait); err == nil && alive == 0 && time.Now().Before(deadline); {
		time.Sleep(time.Second)
		alive, err = i.countReplicas(ctx)
	}
	switch {
	case err != nil:
		i.Skip("replicas", err.Error())
	case alive == 0:
		i.Fail("replicas", "none has renewed its Lease", "Start the relay, or see its log. A CloudCore needs an image from `make cloudcore-image`.")
	default:
		i.Pass("replicas", fmt.Sprint(alive, " running"))
	}
}

func (i *installation) countReplicas(ctx context.Context) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	return nodestatus.CountReplicas(ctx, i.kube.Leases.Leases(i.config.SystemNamespace))
}
