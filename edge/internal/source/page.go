package source

import (
	"context"
	"fmt"
	"math"
	"strings"

	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/selector"
)

func (l *Local) firstPage(ctx context.Context, reader *catalog.Reader, read *Read, s *snapshot.Snapshot) (*Objects, error) {
	objects, err := l.page(ctx, reader, read, s, nil)
	if err == nil && objects.Next != "" {
		objects.unpaged = func() (*Objects, error) { return l.page(ctx, reader, &Read{Scope: read.Scope}, s, nil) }
	}
	return objects, err
}

// page goes through the index once to count. Where a body may be missing it reads that too,
// as an answer that has begun can only be broken off.
func (l *Local) page(ctx context.Context, reader *catalog.Reader, read *Read, s *snapshot.Snapshot, over snapshot.Overlay) (*Objects, error) {
	var prefix string
	if namespace := read.Scope.Exact(selector.NamespaceField); namespace != "" && reader.Resource.Namespaced {
		prefix = namespace + "/"
	}
	within := reader.Range
	within.Start = prefix + strings.TrimPrefix(read.Start, "/")
	selected := reader.Filter.Select(s.Objects(within, over))
	counts := read.Scope.Scope().Labels == "" && read.Scope.Scope().Fields == ""
	objects, verified := &Objects{Version: s.Version}, reader.Verified()
	counted := selected
	if !verified && read.Limit == 0 {
		counted = preloaded(selected, math.MaxInt, l.bodies.Preload)
	}
	var last string
	for o, err := range counted {
		if err == nil && read.Limit > 0 && int64(objects.Count) == read.Limit {
			objects.Next = strings.TrimPrefix(last, prefix) + "\x00"
			if !counts {
				break
			}
			objects.Remaining++
			continue
		}
		if err == nil && (!verified || over[o.Key] != nil) {
			err = l.probe(ctx, l.item(reader, o, o.Version))
		}
		if err != nil {
			return nil, &Unserved{Otherwise: fmt.Errorf("%w: %s", store.ErrLost, err.Error())}
		}
		objects.Count++
		objects.Bytes += int64(o.Size)
		last = o.Key
	}
	if objects.Count == s.Len() && len(over) == 0 {
		reader.NoteVerified()
	}
	objects.All = func(yield func(Item, error) bool) {
		for o, err := range preloaded(selected, objects.Count, l.bodies.Preload) {
			if err != nil {
				yield(Item{}, err)
				return
			}
			if !yield(l.item(reader, o, o.Version), nil) {
				return
			}
		}
	}
	return objects, nil
}

func (l *Local) probe(ctx context.Context, item Item) error {
	done, err := l.memory.Work(ctx, 2*int64(item.Size()))
	if err != nil {
		return err
	}
	defer done()
	_, err = item.JSON()
	return err
}
