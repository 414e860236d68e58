package leader

import (
	"context"
	"errors"
	"runtime"

	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

// stoppableLock keeps a call that the stop cancels from being logged as a failure. It is for
// an elector that has a goroutine to itself, and passes every other error on for it to log.
type stoppableLock struct{ resourcelock.Interface }

func (l stoppableLock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := l.Interface.Get(cluster.Quiet(ctx))
	exitIfCancelled(ctx, err)
	return record, raw, err
}

func (l stoppableLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	err := l.Interface.Create(cluster.Quiet(ctx), record)
	exitIfCancelled(ctx, err)
	return err
}

func (l stoppableLock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	err := l.Interface.Update(cluster.Quiet(ctx), record)
	exitIfCancelled(ctx, err)
	return err
}

// exitIfCancelled ends the elector's goroutine, whose deferred calls end the term. No result would do:
// the elector takes nil for a Lease won, and logs any error, in KubeEdge's client-go to the global logger.
func exitIfCancelled(ctx context.Context, err error) {
	if !errors.Is(ctx.Err(), context.Canceled) {
		return
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.Cause(ctx)) {
		runtime.Goexit()
	}
}
