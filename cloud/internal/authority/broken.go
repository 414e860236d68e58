package authority

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
)

// While the Secrets cannot be listed, the nodes' records are read one by one: one each pollGap, and a pause between the rounds.
const pollGap, pollPause = 50 * time.Millisecond, 5 * time.Second

// admittedNodes are those that have shown this replica a certificate of the CA's.
type admittedNodes struct {
	mu    sync.Mutex
	names sets.Set[string]
}

func (n *admittedNodes) add(name string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.names == nil {
		n.names = sets.New[string]()
	}
	n.names.Insert(name)
}

func (n *admittedNodes) list() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.names.UnsortedList()
}

// pollWhileBroken notices revocations while somebody else's Secret in the namespace cannot be read.
func (a *Authority) pollWhileBroken(ctx context.Context, recheck func(node string)) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if !a.cache.Broken() {
			return
		}
		for _, name := range a.admitted.list() {
			if ctx.Err() != nil || !a.cache.Broken() {
				return
			}
			recheck(name)
			time.Sleep(pollGap)
		}
	}, pollPause)
}
