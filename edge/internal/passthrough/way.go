package passthrough

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/metarelay/metarelay/edge/internal/pods"
)

// reportWait is for a new pod, which may connect a moment before the kubelet has told its address.
const reportWait = 3 * time.Second

// way is where a connection goes. A later one outweighs an earlier.
type way int

const (
	// unknown is for an address that no pod has.
	unknown way = iota
	toEdge
	// toEither is to the apiserver if that answers. Otherwise the pod may yet trust the edge, as its ca.crt has been renewed.
	toEither
	toApiserver
)

func awaitWay(ctx context.Context, table *pods.Table, from netip.Addr) way {
	ctx, cancel := context.WithTimeout(ctx, reportWait)
	defer cancel()
	onHost := isOwn(from)
	for state := table.Loaded(); ; state = table.Current() {
		if found := wayOf(state, from, onHost); found != unknown {
			return found
		}
		select {
		case <-state.Replaced:
		case <-ctx.Done():
			return toEdge
		}
	}
}

// wayOf cannot tell the pods in the node's own network apart, and so goes by the one that needs most.
func wayOf(state *pods.State, from netip.Addr, onHost bool) (found way) {
	if onHost {
		found = toEdge
	}
	for _, pod := range state.Pods {
		switch {
		case pod.Ended || pod.HostNetwork != onHost || !onHost && !slices.Contains(pod.Addresses, from):
		case pod.OptedOut() && !onHost:
			found = toApiserver
		case pod.OptedOut() || pod.Direct:
			found = max(found, toEither)
		default:
			found = max(found, toEdge)
		}
	}
	return found
}

// Predates says that an address is that of a pod which may not have loaded the node's CA. It does not wait.
func (s *Switch) Predates(from netip.Addr) bool {
	return wayOf(s.options.Pods.Current(), from, false) == toEither
}

func isOwn(address netip.Addr) bool {
	own, _ := net.InterfaceAddrs() // then the address counts as a pod's
	return slices.ContainsFunc(own, func(other net.Addr) bool {
		network, ok := other.(*net.IPNet)
		return ok && network.IP.Equal(address.AsSlice())
	})
}
