package status

import (
	"context"
	"encoding/json"
	"time"

	"github.com/metarelay/metarelay/internal/version"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// lookEvery spaces the reports of a node whose views come and go.
const lookEvery = 2 * time.Second

// Run reports to the cloud on each connection and after a change, until ctx ends. An idle node sends nothing.
func (n *Node) Run(ctx context.Context) error {
	var session uint64
	var told protocol.NodeStatus
	for n.Uplink.AwaitOnline(ctx) == nil {
		link, changed := n.Uplink.State()
		if now := (protocol.NodeStatus{Version: version.Get(), Views: n.Views.Count()}); now != told || link.Session != session {
			session, told = link.Session, now
			text, _ := json.Marshal(now) //nolint:errchkjson // plain fields only
			// Either the link is lost, and the next gets a report, or the cloud wants none.
			_ = n.Hub.Send(ctx, protocol.StatusModule, text)
		}
		select {
		case <-time.After(lookEvery):
		case <-changed:
		case <-ctx.Done():
		}
	}
	return nil
}
