package nodeclient

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/pkg/selector"
)

const firstRetry, longestRetry = 100 * time.Millisecond, 30 * time.Second

// Table is what a job keeps of a scope's objects. It must not keep their JSON. Only one goroutine calls it.
type Table interface {
	// Clear begins a new state.
	Clear()
	Put(json []byte)
	Remove(json []byte)
	// Publish says that the table has a whole state.
	Publish()
}

// Follow keeps a table current until ctx ends.
func (c *Client) Follow(ctx context.Context, scope *selector.Selector, table Table) {
	for pause := firstRetry; ctx.Err() == nil; pause = min(2*pause, longestRetry) {
		_, linkChanged := c.Router.Uplink.State()
		began := time.Now()
		if err := c.listAndWatch(ctx, scope, table); err != nil && ctx.Err() == nil {
			klog.V(1).InfoS("Cannot follow what the node's overlays need", "scope", scope.String(), "cause", err.Error())
		}
		if time.Since(began) > longestRetry {
			pause = firstRetry
		}
		select {
		case <-time.After(pause):
		case <-linkChanged:
		case <-ctx.Done():
		}
	}
}

func (c *Client) listAndWatch(ctx context.Context, scope *selector.Selector, table Table) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	read, pass, err := c.admit(ctx, Kubelet, "watch", scope)
	if err != nil {
		return err
	}
	table.Clear()
	if read.Version, err = c.List(ctx, scope, table.Put); err != nil {
		return err
	}
	table.Publish()
	answer, err := source.Parsed{Router: c.Router}.Watch(pass.Lasts, read)
	if err != nil {
		return err
	}
	defer answer.Close()
	return answer.Events(pass.Lasts, &tableSink{table: table})
}

type tableSink struct {
	table   Table
	changed bool
}

// Send implements source.Sink.
func (s *tableSink) Send(e source.Event) error {
	if e.Type == watch.Bookmark {
		return nil
	}
	json, err := e.Item.JSON()
	if err != nil {
		return err
	}
	s.changed = true
	if e.Type == watch.Deleted {
		s.table.Remove(json)
	} else {
		s.table.Put(json)
	}
	return nil
}

// Flush implements source.Sink.
func (s *tableSink) Flush() error {
	if s.changed {
		s.changed = false
		s.table.Publish()
	}
	return nil
}
