package catalog

import (
	"sync"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

// floors knows what a new view must not start below: the present epoch and, by resource, a version that includes the node's latest write.
type floors struct {
	mu      sync.Mutex
	epoch   uint64
	written map[schema.GroupResource]uint64
}

func newFloors() *floors { return &floors{written: map[schema.GroupResource]uint64{}} }

func (f *floors) presentEpoch() uint64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.epoch
}

// begin moves to an epoch, unless that is over. Either way the versions so far may be of another history.
func (f *floors) begin(epoch uint64) (began bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	began = epoch > f.epoch
	f.epoch = max(f.epoch, epoch)
	clear(f.written)
	return began
}

func (f *floors) raise(resource schema.GroupResource, version uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.written[resource] = max(f.written[resource], version)
}

func (f *floors) of(resource schema.GroupResource) uint64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.written[resource]
}
