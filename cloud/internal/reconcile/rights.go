package reconcile

import (
	"context"
	"fmt"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/rights"
)

// AwaitRights waits until the cloud has the rights, and says once which it lacks. It returns false if ctx ends first.
func AwaitRights(ctx context.Context, c *cluster.Cluster, controller string, wanted []rights.Right) bool {
	said := false
	granted := Retry(ctx, func(ctx context.Context) error {
		missing, err := rights.Missing(ctx, c, wanted)
		if err != nil || len(missing) == 0 {
			return err
		}
		wanted = missing
		if !said {
			klog.InfoS("A controller stays idle until the cloud has the rights for it", "controller", controller, "missing", rights.Describe(missing))
			said = true
		}
		return fmt.Errorf("the cloud may not %s", rights.Describe(missing))
	})
	if granted && said {
		klog.InfoS("A controller has its rights now", "controller", controller)
	}
	return granted
}
