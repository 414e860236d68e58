package dynamiccontroller

import (
	"math"
	"sync"
	"time"

	"github.com/metarelay/metarelay/pkg/selector"
)

// firm is the allowance of a want whose node has, or will take, all that it selects.
const firm = math.MaxInt64

// want is a scope whose bodies are kept, in one form.
type want struct {
	// Fixed.
	selector *selector.Selector
	form     form

	// Under the mutex of wants.
	// matcher is nil until the resource is known, and for a scope that does not fit it.
	matcher *selector.Matcher
	holders int
	// allowance is how many more bytes are kept for it. A node may yet decline a large view.
	allowance int64
	lingering *time.Timer
}

// wants decides which bodies are kept. It outlives a resource's handlers, so that the next one keeps them as it lists.
type wants struct {
	// Fixed.
	// linger is how long a firm want outlasts its holders, for a node that comes back.
	linger time.Duration
	shrunk chan struct{}

	mu      sync.Mutex
	shape   *shape
	byKey   map[groupKey]*want
	byTrait setIndex[trait, want]
	// ended are those whose bodies have yet to be let go.
	ended []*want
}

func newWants(linger time.Duration) *wants {
	return &wants{linger: linger, shrunk: make(chan struct{}, 1), byKey: map[groupKey]*want{}, byTrait: setIndex[trait, want]{}}
}

// hold returns the want of a scope, which must be released.
func (all *wants) hold(scope *selector.Selector, f form, allowance int64) *want {
	all.mu.Lock()
	defer all.mu.Unlock()
	key := groupKey{scope.Scope(), f}
	w := all.byKey[key]
	if w == nil {
		w = &want{selector: scope, form: f}
		all.byKey[key] = w
		all.byTrait.add(demanded(scope), w)
		w.bind(all.shape)
	}
	if w.lingering != nil {
		w.lingering.Stop()
		w.lingering = nil
	}
	w.holders++
	w.allowance = max(w.allowance, allowance)
	return w
}

func (w *want) bind(s *shape) {
	if s != nil {
		w.matcher, _ = s.bind(w.selector) // its subscription is refused
	}
}

func (all *wants) makeFirm(w *want) {
	all.mu.Lock()
	defer all.mu.Unlock()
	w.allowance = firm
}

func (all *wants) release(w *want) {
	all.mu.Lock()
	defer all.mu.Unlock()
	w.holders--
	switch {
	case w.holders > 0:
	case w.allowance != firm:
		all.end(w)
	default:
		w.lingering = time.AfterFunc(all.linger, func() {
			all.mu.Lock()
			defer all.mu.Unlock()
			all.end(w)
		})
	}
}

// end needs mu held.
func (all *wants) end(w *want) {
	key := groupKey{w.selector.Scope(), w.form}
	if w.holders > 0 || all.byKey[key] != w {
		return
	}
	delete(all.byKey, key)
	all.byTrait.remove(demanded(w.selector), w)
	if w.matcher != nil {
		all.ended = append(all.ended, w)
		signal(all.shrunk)
	}
}

// takeEnded returns wants that nobody changes any more.
func (all *wants) takeEnded() []*want {
	all.mu.Lock()
	defer all.mu.Unlock()
	ended := all.ended
	all.ended = nil
	return ended
}

// reshape is for a new handler, which has no bodies yet.
func (all *wants) reshape(s *shape) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.shape, all.ended = s, nil
	for _, w := range all.byKey {
		w.bind(s)
	}
}

// admit returns the forms in which a body that has come is kept, and counts it against the allowances.
func (all *wants) admit(e *entry) (admitted formSet) {
	all.each(e, func(w *want) {
		size := int64(e.sizes[w.form])
		if w.allowance < size {
			return
		}
		if w.allowance != firm {
			w.allowance -= size
		}
		admitted[w.form] = true
	})
	return admitted
}

// of returns the forms in which an object is wanted.
func (all *wants) of(e *entry) (wanted formSet) {
	all.each(e, func(w *want) { wanted[w.form] = true })
	return wanted
}

func (all *wants) each(e *entry, visit func(*want)) {
	all.mu.Lock()
	defer all.mu.Unlock()
	visitTraits(e, func(t trait) {
		for w := range all.byTrait.of(t) {
			if w.matcher != nil && e.in(w.matcher) {
				visit(w)
			}
		}
	})
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
