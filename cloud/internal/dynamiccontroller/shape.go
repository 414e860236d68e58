package dynamiccontroller

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// shape makes a resource's entries, and the matchers for them. An entry has the values of the selectable fields as a JSON array.
type shape struct {
	resource *protocol.Resource
	// paths lead to those values in an object, and the fields of indexed lead to them in the array.
	paths   []string
	indexed protocol.Resource
}

func newShape(resource *protocol.Resource) *shape {
	s := &shape{resource: resource, indexed: protocol.Resource{Namespaced: resource.Namespaced}}
	for _, f := range resource.Fields {
		indexed := protocol.Field{Name: f.Name, Default: f.Default}
		for _, dotted := range f.Paths {
			steps := strings.Split(dotted, ".")
			for i := range steps {
				steps[i] = gjson.Escape(steps[i])
			}
			indexed.Paths = append(indexed.Paths, strconv.Itoa(len(s.paths)))
			s.paths = append(s.paths, strings.Join(steps, "."))
		}
		s.indexed.Fields = append(s.indexed.Fields, indexed)
	}
	return s
}

func (s *shape) bind(scope *selector.Selector) (*selector.Matcher, error) {
	matcher, err := scope.Bind(&s.indexed)
	if err != nil {
		return nil, protocol.Unsupported.Because(err.Error())
	}
	return matcher, nil
}

// entryOf shares no memory with the record's JSON.
func (s *shape) entryOf(r *record.Record) *entry {
	e := &entry{key: r.Key, uid: strings.Clone(r.UID), node: strings.Clone(r.Node), labels: r.PackedLabels(), version: r.Version, digest: r.Digest}
	e.sizes = [forms]int32{wholeObjects: int32(r.Size()), metadataOnly: int32(r.MetadataSize)} //nolint:gosec // objects are bounded
	if deletion := satoken.DeletionOf(r.JSON); !deletion.IsZero() {
		e.deletion = &deletion
	}
	if len(s.paths) == 0 {
		return e
	}
	values := make([]string, len(s.paths))
	for i, path := range s.paths {
		values[i] = cmp.Or(gjson.GetBytes(r.JSON, path).Raw, `""`)
	}
	e.fields = slices.Clip([]byte("[" + strings.Join(values, ",") + "]"))
	return e
}
