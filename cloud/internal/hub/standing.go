package hub

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// standingRetry is the pause after a check of a node's standing that the apiserver did not answer.
const standingRetry = 5 * time.Second

// Recheck drops a node, or with "" every node, that is no longer admitted.
func (h *Hub) Recheck(node string) {
	h.mu.RLock()
	sessions := []*session{h.byNode[node]}
	if node == "" {
		sessions = slices.Collect(maps.Values(h.sessions))
	}
	h.mu.RUnlock()
	for _, s := range sessions {
		if s != nil {
			s.review.Reset(0)
		}
	}
}

// checkStanding runs when a session begins, when its node's Secret changes, and
// when its certificate is due for renewal. The cloud's clock decides that, as a node's may be wrong.
func (s *session) checkStanding(ctx context.Context) {
	s.standingMu.Lock()
	defer s.standingMu.Unlock()
	if ctx.Err() != nil {
		return
	}
	cert := s.cert.Load()
	// Set first, so that a Recheck from now on is not lost.
	s.review.Reset(max(time.Until(authority.RenewAt(cert)), standingRetry))
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	var err error
	if time.Now().Before(authority.RenewAt(cert)) {
		err = s.hub.Authority.Admit(ctx, cert)
	} else if renewed, failed := s.hub.Authority.Renew(ctx, cert); failed == nil {
		s.cert.Store(renewed)
		s.hub.changed(s.node)
		s.notify(protocol.Encode(&protocol.Renewal{Certificate: renewed.Raw}))
		s.review.Reset(0)
	} else {
		err = failed
	}
	if _, denied := errors.AsType[authority.Denial](err); denied {
		klog.InfoS("Dropping a node", "node", s.node, "reason", err.Error())
		s.stop(err)
	} else if err != nil {
		s.review.Reset(standingRetry)
	}
}
