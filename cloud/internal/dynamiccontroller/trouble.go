package dynamiccontroller

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/cloud/internal/informer"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// cause is why a resource cannot be followed. Its name is a metric's label.
type cause struct {
	name, text string
	// brief is how long it is expected to last. Until then open watches wait, since a whole fleet's would be a flood for the apiserver.
	brief time.Duration
}

var (
	unreachable = cause{"unreachable", "the apiserver is out of reach", 365 * 24 * time.Hour}
	forbidden   = cause{"forbidden", "the apiserver does not allow it", 0}
	throttled   = cause{"throttled", "the apiserver has asked it to wait", 35 * time.Second}
	stuck       = cause{"stuck", "its watch brings nothing, and does not end", 15 * time.Second}
	slow        = cause{"slow", "its first list is still under way", 15 * time.Second}
	failing     = cause{"failing", "the apiserver fails to list or watch it", 15 * time.Second}
)

// sparesLists says that a list of a small scope may work all the same.
func (c cause) sparesLists() bool { return c == stuck || c == slow || c == failing }

var errSlow = errors.New("the first list takes long")

// trouble is a cause with its details.
type trouble struct {
	cause
	resource string
	err      error
	since    time.Time
}

// troubleAfter explains an error. before is the trouble so far, if any.
func troubleAfter(before *trouble, c *cluster.Cluster, of collection.Target, err error) *trouble {
	t := &trouble{cause: failing, resource: of.GVR.GroupResource().String(), err: err, since: time.Now()}
	_, lacksPermission := errors.AsType[collection.PermissionError](err)
	switch {
	case c.Down():
		t.cause = unreachable
	case lacksPermission:
		t.cause = forbidden
	case cluster.RetryAfter(err) > 0:
		t.cause = throttled
	case errors.Is(err, informer.ErrStuck):
		t.cause = stuck
	case errors.Is(err, errSlow):
		t.cause = slow
	}
	if before != nil && before.cause != unreachable {
		t.since = before.since
	}
	return t
}

// refusal is what a node may hear. The apiserver's own words may name objects that are not the node's business.
func (t *trouble) refusal() error {
	if t.cause == forbidden {
		return t.err
	}
	return protocol.Unavailable.Because(fmt.Sprintf("metarelay-cloud cannot follow %s: %s", t.resource, t.text))
}

// confined says that nodes are to be refused, since the operator has kept the resource from the cloud.
func (t *trouble) confined() bool {
	lacking, _ := errors.AsType[collection.PermissionError](t.err)
	return lacking.Confined
}

// final says that an error is the last word on a resource, and no trouble that passes.
func final(err error) bool {
	_, lacksPermission := errors.AsType[collection.PermissionError](err)
	return protocol.NotFound.Is(err) || protocol.Unsupported.Is(err) || protocol.CloudForbidden.Is(err) && !lacksPermission
}

// passes says that an error is a trouble: one that is neither final nor mended by subscribing again.
func passes(err error) bool { return err != nil && !final(err) && !protocol.Interrupted.Is(err) }

// troubles tells the operator, by the log and a metric that has a series only while something is wrong.
type troubles struct {
	gauge *prometheus.GaugeVec

	mu     sync.Mutex
	counts map[[2]string]int
}

func newTroubles(gauge *prometheus.GaugeVec) *troubles {
	return &troubles{gauge: gauge, counts: map[[2]string]int{}}
}

// replace hears that one trouble has followed another. Either may be nil.
func (all *troubles) replace(before, after *trouble) {
	if before == after || before != nil && after != nil && before.cause == after.cause {
		return
	}
	all.count(before, -1)
	all.count(after, 1)
	// The apiserver's absence is logged once for all resources.
	if after != nil && after.cause != unreachable {
		klog.ErrorS(after.err, "Cannot follow a resource, so nodes cannot hold it", "resource", after.resource, "cause", after.name)
	}
}

func (all *troubles) count(t *trouble, by int) {
	if t == nil {
		return
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	labels := [2]string{t.resource, t.name}
	all.counts[labels] += by
	all.gauge.WithLabelValues(labels[:]...).Add(float64(by))
	if all.counts[labels] == 0 {
		delete(all.counts, labels)
		all.gauge.DeleteLabelValues(labels[:]...)
	}
}
