package source

import (
	"iter"

	"github.com/metarelay/metarelay/edge/internal/store"
)

// preloadBytes is how far an answer reads ahead of its client. A larger object is read alone, in its turn.
const preloadBytes = 128 << 10

// preloaded yields the first count objects. It has their bodies brought into the cache a batch at a time.
func preloaded(objects iter.Seq2[*store.Object, error], count int, preload func([]*store.Object)) iter.Seq2[*store.Object, error] {
	return func(yield func(*store.Object, error) bool) {
		var batch []*store.Object
		var bytes, taken int
		flush := func() bool {
			preload(batch)
			for _, o := range batch {
				if !yield(o, nil) {
					return false
				}
			}
			batch, bytes = batch[:0], 0
			return true
		}
		for o, err := range objects {
			if taken == count {
				break
			}
			if err != nil {
				yield(nil, err)
				return
			}
			if bytes+o.Size > preloadBytes && !flush() {
				return
			}
			batch = append(batch, o)
			bytes += o.Size
			taken++
		}
		flush()
	}
}
