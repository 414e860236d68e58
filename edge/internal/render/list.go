package render

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"
)

// List is a list whose items are rendered one at a time.
type List struct {
	Meta  metav1.ListMeta
	Empty bool
	// Each visits the items, each of which is valid only meanwhile. It may be called more than once.
	Each func(visit func(Object) error) error
}

// Out is a body that is being written.
type Out interface {
	Add(Pieces) error
	// AddMade adds what produce returns, which takes about so much memory. It may call produce more than once.
	AddMade(memory int64, produce func() (Pieces, error)) error
	// Work runs what takes about so much memory, and adds nothing.
	Work(memory int64, work func() error) error
}

// WriteList writes the answer to a list.
func (f *Format) WriteList(out Out, list List) error {
	if f.protobuf() {
		return f.writeProtobufList(out, list)
	}
	head, tail, err := f.listFrame(list)
	if err != nil {
		return err
	}
	if list.Empty {
		whole, err := f.Text(Pieces{head, tail})
		if err != nil {
			return err
		}
		return out.Add(whole)
	}
	before, between, after, err := f.layOut(head, tail)
	if err != nil {
		return err
	}
	var present Object
	item, lead := f.itemRenderer(), before
	produce := func() (Pieces, error) { return item(lead, present) }
	err = list.Each(func(o Object) error {
		present = o
		err := out.AddMade(f.Memory(o), produce)
		lead = between
		return err
	})
	if err != nil {
		return err
	}
	return out.Add(Pieces{after})
}

// listFrame returns the compact JSON before and after the items.
func (f *Format) listFrame(list List) (head, tail []byte, err error) {
	meta := list.Meta
	metadata, err := json.Marshal(meta)
	switch {
	case f.IsTable():
		return f.tableFrame(meta, f.columns())
	case f.as != "" && list.Empty:
		return fmt.Appendf(nil, `%s"metadata":%s,"items":null`, typeFields(f.metaKind(asPartialList)), metadata), closing, err
	case f.as != "":
		return fmt.Appendf(nil, `%s"metadata":%s,"items":[`, typeFields(f.metaKind(asPartialList)), metadata), []byte("]}"), err
	case !f.resource.Custom:
		return fmt.Appendf(nil, `%s"metadata":%s,"items":[`, typeFields(f.gvr.GroupVersion().WithKind(f.resource.ListKind)), metadata), []byte("]}"), err
	}
	metadata, err = json.Marshal(struct {
		Continue  string `json:"continue"`
		Remaining *int64 `json:"remainingItemCount,omitempty"`
		Version   string `json:"resourceVersion"`
	}{meta.Continue, meta.RemainingItemCount, meta.ResourceVersion})
	return fmt.Appendf(nil, `{"apiVersion":%q,"items":[`, f.gvr.GroupVersion()), fmt.Appendf(nil, `],"kind":%q,"metadata":%s}`, f.resource.ListKind, metadata), err
}

const (
	itemIndent = "    "
	reusedUpTo = 16 << 10
)

// layOut returns the text before the first item, between two, and after the last. It renders a list of one stand-in to find them.
func (f *Format) layOut(head, tail []byte) (before, between, after []byte, err error) {
	standIn := "X" + rand.Text()
	marker := `"` + standIn + `"`
	sample, err := f.Text(Pieces{head, []byte(marker), tail})
	switch between = comma; {
	case f.mediaType == runtime.ContentTypeYAML:
		marker, between = "- "+standIn+"\n", nil
	case f.pretty:
		between = []byte(",\n" + itemIndent)
	}
	before, after, _ = bytes.Cut(sample.join(), []byte(marker))
	return before, between, after, err
}

// itemRenderer returns what renders an item after some text.
func (f *Format) itemRenderer() func(lead []byte, o Object) (Pieces, error) {
	compact := f.compactItem()
	var room [4][]byte
	return func(lead []byte, o Object) (Pieces, error) {
		object, err := o.JSON()
		if err != nil {
			return nil, err
		}
		to := room[:0]
		// A large body must not stay reachable from here while its client is waited for.
		if len(object) > reusedUpTo {
			to = nil
		}
		item, err := compact(append(to, lead), object)
		switch {
		case err != nil:
			return nil, err
		case f.mediaType == runtime.ContentTypeYAML:
			item[0] = []byte("[")
			text, err := yaml.JSONToYAML(append(item, []byte("]")).join())
			return Pieces{lead, text}, err
		case f.pretty:
			var text bytes.Buffer
			err := json.Indent(&text, item[1:].join(), itemIndent, "  ")
			return Pieces{lead, text.Bytes()}, err
		}
		return item, nil
	}
}

func (f *Format) compactItem() func(to Pieces, object []byte) (Pieces, error) {
	if f.IsTable() {
		columns := f.columns()
		return func(to Pieces, object []byte) (Pieces, error) {
			row, err := f.row(columns, object)
			return append(to, row), err
		}
	}
	typed := []byte(typeFields(f.kind()))
	return func(to Pieces, object []byte) (Pieces, error) {
		if f.as != "" {
			return append(to, f.partial(object)...), nil
		}
		// An item of a built-in kind does not repeat its type.
		if rest, cut := bytes.CutPrefix(object, typed); cut {
			return append(to, opening, rest), nil
		}
		return append(to, object), nil
	}
}
