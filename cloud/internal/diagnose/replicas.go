package diagnose

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/nodestatus"
	"github.com/metarelay/metarelay/internal/checklist"
)

const (
	leasePoll     = time.Second / 2
	restartRemedy = "If the settings have changed, restart the relay, or the CloudCore that it runs in."
)

// tryReplicas returns those that run, if it can tell.
func (i *installation) tryReplicas(ctx context.Context, wait time.Duration) []nodestatus.Replica {
	if i.controllers.Off(controllers.NodeStatus) != nil {
		i.Skip("replicas", "they keep no Leases, by their --controllers")
		return nil
	}
	running, err := i.awaitRenewals(ctx, wait)
	if err != nil {
		i.Skip("replicas", err.Error())
		return nil
	}
	if running == nil {
		i.Fail("replicas", "none renews its Lease", "Start the relay, or see its log. A CloudCore needs an image from `make cloudcore-image`.")
		return nil
	}
	for _, replica := range running {
		if differences := i.differences(replica.Settings); differences != "" {
			i.Warn("replicas", "a replica runs with "+differences, restartRemedy+" Otherwise pass those that it has.")
			return running
		}
	}
	i.Pass("replicas", fmt.Sprint(len(running), " running"))
	return running
}

// differences leaves the CAs for joins to tryJoinCAs, since their file has another path on another machine.
func (i *installation) differences(running *nodestatus.Settings) string {
	if running == nil {
		return ""
	}
	list := func(items []string) string { return strings.Join(items, ",") }
	return checklist.Differences([]checklist.Setting{
		{Flag: "--serving-signer", Running: running.ServingSigner, Checked: i.config.ServingSigner},
		{Flag: "--namespaces", Running: list(running.Namespaces), Checked: list(i.config.Namespaces)},
		{Flag: "--resources", Running: list(running.Resources), Checked: list(i.config.Resources)},
		{Flag: "--controllers", Running: list(running.Controllers), Checked: list(i.config.Controllers)},
	})
}

// awaitRenewals returns the replicas that it sees renew their Lease: one that has crashed, or keeps crashing, leaves a fresh Lease too.
// It gives each Lease its duration for that, and wait for a first one to come.
func (i *installation) awaitRenewals(ctx context.Context, wait time.Duration) ([]nodestatus.Replica, error) {
	began, firstSeen := time.Now(), map[string]time.Time{}
	for ; ; time.Sleep(leasePoll) {
		all, err := i.listReplicas(ctx)
		if err != nil {
			return nil, err
		}
		var running []nodestatus.Replica
		var longestSilent time.Duration
		for _, replica := range all {
			first, known := firstSeen[replica.Name]
			if known && !first.Equal(replica.Renewed) {
				running = append(running, replica)
				continue
			}
			firstSeen[replica.Name] = replica.Renewed
			longestSilent = max(longestSilent, replica.Lasts)
		}
		if running != nil {
			wait = 0
		}
		if time.Since(began) >= max(wait, longestSilent) {
			return running, nil
		}
	}
}

func (i *installation) listReplicas(ctx context.Context) ([]nodestatus.Replica, error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	return nodestatus.Replicas(ctx, i.kube.Leases.Leases(i.config.SystemNamespace))
}
