package render

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/yaml"

	"github.com/metarelay/metarelay/internal/record"
)

// Pieces is a body as slices to be written in turn. Most are the stored bytes themselves.
type Pieces [][]byte

// Len is the body's length.
func (p Pieces) Len() (n int) {
	for _, piece := range p {
		n += len(piece)
	}
	return n
}

func (p Pieces) join() []byte { return slices.Concat(p...) }

var (
	comma    = []byte(",")
	newline  = []byte("\n")
	closing  = []byte("}")
	eventEnd = []byte("}\n")
)

func typeFields(kind schema.GroupVersionKind) string {
	return fmt.Sprintf(`{"kind":%q,"apiVersion":%q,`, kind.Kind, kind.GroupVersion())
}

// Object renders the answer to a get.
func (f *Format) Object(r *record.Record) (Pieces, error) {
	body, err := f.object(r)
	if err != nil || f.protobuf() {
		return body, err
	}
	return f.Text(body)
}

func (f *Format) object(r *record.Record) (Pieces, error) {
	switch {
	case f.IsTable():
		return f.table([]*record.Record{r}, metav1.ListMeta{ResourceVersion: strconv.FormatUint(r.Version, 10)})
	case f.protobuf():
		kind, message, err := f.message(r)
		return envelope(kind, Pieces{message}), err
	case f.as != "":
		return f.partial(r.JSON), nil
	}
	return Pieces{r.JSON}, nil
}

func (f *Format) partial(object []byte) Pieces {
	return Pieces{[]byte(typeFields(f.metaKind(asPartial)) + `"metadata":`), metadataOf(object), closing}
}

func metadataOf(object []byte) []byte {
	found := gjson.GetBytes(object, "metadata")
	return object[found.Index:][:len(found.Raw)]
}

// List renders the answer to a list.
func (f *Format) List(records []*record.Record, meta metav1.ListMeta) (Pieces, error) {
	if f.protobuf() {
		return f.protobufList(records, meta)
	}
	if f.IsTable() {
		table, err := f.table(records, meta)
		if err != nil {
			return nil, err
		}
		return f.Text(table)
	}
	head, tail, err := f.listFrame(meta, len(records))
	if err != nil {
		return nil, err
	}
	body := append(make(Pieces, 0, 2*len(records)+2), head)
	// An item of a built-in kind does not repeat its type. The comma before the cut is replaced by a brace.
	typed, opening := []byte(typeFields(f.kind())), []byte(",{")
	for i, r := range records {
		item, cut := bytes.CutPrefix(r.JSON, typed)
		if cut && f.as == "" {
			body = append(body, opening[max(1-i, 0):], item)
			continue
		}
		if i > 0 {
			body = append(body, comma)
		}
		if f.as != "" {
			body = append(body, f.partial(r.JSON)...)
		} else {
			body = append(body, r.JSON)
		}
	}
	return f.Text(append(body, tail))
}

func (f *Format) listFrame(meta metav1.ListMeta, items int) (head, tail []byte, err error) {
	metadata, err := json.Marshal(meta)
	switch {
	case f.as != "" && items == 0:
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

// Text turns compact JSON into the format's own text.
func (f *Format) Text(body Pieces) (Pieces, error) {
	switch {
	case f.mediaType == runtime.ContentTypeYAML:
		text, err := yaml.JSONToYAML(body.join())
		return Pieces{text}, err
	case f.pretty:
		var text bytes.Buffer
		err := json.Indent(&text, body.join(), "", "  ")
		return Pieces{text.Bytes()}, err
	}
	return append(body, newline), nil
}

// Document renders JSON of a kind that apimachinery defines, such as a Status or a discovery document.
func (f *Format) Document(text []byte) (Pieces, error) {
	if !f.protobuf() {
		return f.Text(Pieces{bytes.TrimSpace(text)})
	}
	return protobufDocument(text)
}

// Event renders one event of a watch.
func (f *Format) Event(kind watch.EventType, r *record.Record) (Pieces, error) {
	object, err := f.object(r)
	return f.event(kind, object), err
}

// ErrorEvent renders the event that ends a watch with a Status.
func (f *Format) ErrorEvent(status []byte) (Pieces, error) {
	if !f.protobuf() {
		return f.event(watch.Error, Pieces{status}), nil
	}
	object, err := protobufDocument(status)
	return f.event(watch.Error, object), err
}

func (f *Format) event(kind watch.EventType, object Pieces) Pieces {
	if f.protobuf() {
		return protobufEvent(kind, object)
	}
	return RawEvent(kind, object...)
}

// RawEvent renders an event of a JSON watch around an object that is JSON already.
func RawEvent(kind watch.EventType, object ...[]byte) Pieces {
	return slices.Concat(Pieces{[]byte(`{"type":"` + kind + `","object":`)}, object, Pieces{eventEnd})
}

// Bookmark renders a bookmark, which may be the one that ends a streaming list.
func (f *Format) Bookmark(version uint64, endsList bool) (Pieces, error) {
	meta := metav1.ObjectMeta{ResourceVersion: strconv.FormatUint(version, 10)}
	if endsList {
		meta.Annotations = map[string]string{metav1.InitialEventsAnnotationKey: "true"}
	}
	text, err := emptyObject(f.kind(), meta)
	if err != nil {
		return nil, err
	}
	r := &record.Record{Version: version}
	r.JSON = text
	return f.Event(watch.Bookmark, r)
}
