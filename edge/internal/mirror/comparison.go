package mirror

import (
	"slices"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Turn is a view's place among those that may lack the same objects. One fetches them, and the next borrows them.
type Turn struct {
	// Come is closed when the view is to wait no longer.
	Come <-chan struct{}
	// End must be called once, whether the turn has come or not.
	End func()
}

// comparison is a catch-up by difference, from the cloud's outline to its commit.
type comparison struct {
	outline protocol.Hashes
	turn    Turn
	// answered says that the cloud has been told what the view has.
	answered bool
}

// beginComparison waits for no turn if a reader has nothing else, or if a write may be waiting.
func (r *runner) beginComparison(outline protocol.Hashes) {
	r.sub.comparison = &comparison{outline: outline, turn: r.keeper.TakeTurn()}
	if r.replica.Loaded() == nil || !r.state.Follow || r.state.Required > r.state.Heard {
		r.answerComparison()
	}
}

// turnToCome returns nil unless an answer waits for its turn.
func (s *subscription) turnToCome() <-chan struct{} {
	if s == nil || s.comparison == nil || s.comparison.answered {
		return nil
	}
	return s.comparison.turn.Come
}

func (r *runner) answerComparison() {
	r.sub.comparison.answered = true
	r.borrowChanges()
	r.sub.stream.Send(r.staging.want(r.sub.comparison.outline))
}

// borrowChanges stages what other views have had since this one's position. The cloud drops any that is not in its snapshot.
func (r *runner) borrowChanges() {
	present := r.replica.Loaded()
	// The other views share a damaged body.
	if present == nil || r.damaged {
		return
	}
	parts := r.keeper.Parts()
	if parts == nil {
		return
	}
	changed := slices.DeleteFunc(parts.Objects, func(o *store.Object) bool {
		staged := r.staging.objects[o.Key]
		return o.Version <= present.Version || staged != nil && o.Version <= staged.Version
	})
	if len(changed) > 0 {
		_ = r.staging.add(nil, changed) // the cloud has them too
	}
}

func (s *subscription) endComparison() {
	if s != nil && s.comparison != nil {
		s.comparison.turn.End()
		s.comparison = nil
	}
}
