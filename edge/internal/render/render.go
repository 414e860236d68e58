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

// From returns what follows the first bytes.
func (p Pieces) From(offset int) Pieces {
	for len(p) > 0 && offset >= len(p[0]) {
		offset, p = offset-len(p[0]), p[1:]
	}
	if len(p) == 0 {
		return nil
	}
	return append(Pieces{p[0][offset:]}, p[1:]...)
}

func (p Pieces) join() []byte { return slices.Concat(p...) }

var (
	comma    = []byte(",")
	newline  = []byte("\n")
	opening  = []byte("{")
	closing  = []byte("}")
	eventEnd = []byte("}\n")
)

func typeFields(kind schema.GroupVersionKind) string {
	return fmt.Sprintf(`{"kind":%q,"apiVersion":%q,`, kind.Kind, kind.GroupVersion())
}

// Object is an object whose body is read when it is rendered.
type Object interface {
	// Size is about the length of the JSON.
	Size() int
	JSON() ([]byte, error)
	// Protobuf returns what encode makes of the JSON, perhaps from an earlier call.
	Protobuf(encode func(json []byte) ([]byte, error)) ([]byte, error)
	// ProtobufSize is the length of that.
	ProtobufSize(encode func(json []byte) ([]byte, error)) (int, error)
}

// Memory is about what it takes to render an object.
func (f *Format) Memory(o Object) int64 {
	times := 2
	switch {
	case f.mediaType == runtime.ContentTypeYAML:
		times = 16
	case f.protobuf() || f.pretty || f.IsTable():
		times = 4
	}
	return int64(times * o.Size())
}

// WriteObject writes the answer to a get.
func (f *Format) WriteObject(out Out, o Object) error {
	return out.AddMade(f.Memory(o), func() (Pieces, error) {
		body, err := f.object(o, true)
		if err != nil || f.protobuf() {
			return body, err
		}
		return f.Text(body)
	})
}

func (f *Format) object(o Object, withColumns bool) (Pieces, error) {
	if f.protobuf() {
		kind, message, err := f.message(o)
		return envelope(kind, Pieces{message}), err
	}
	object, err := o.JSON()
	switch {
	case err != nil:
		return nil, err
	case f.IsTable():
		return f.tableOfOne(object, withColumns)
	case f.as != "":
		return f.partial(object), nil
	}
	return Pieces{object}, nil
}

func (f *Format) partial(object []byte) Pieces {
	return Pieces{[]byte(typeFields(f.metaKind(asPartial)) + `"metadata":`), metadataOf(object), closing}
}

func metadataOf(object []byte) []byte {
	found := gjson.GetBytes(object, "metadata")
	return object[found.Index:][:len(found.Raw)]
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

// WriteEvent writes one event of a watch.
func (f *Format) WriteEvent(out Out, kind watch.EventType, o Object) error {
	withColumns := f.takeColumns()
	return out.AddMade(f.Memory(o), func() (Pieces, error) {
		object, err := f.object(o, withColumns)
		return f.event(kind, object), err
	})
}

// takeColumns is true for a watch's first event, whose table alone describes the columns.
func (f *Format) takeColumns() bool {
	first := !f.headed
	f.headed = true
	return first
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
	switch {
	case !f.protobuf():
		return RawEvent(kind, object...)
	case f.inMessages:
		return protobufEvent(kind, object)
	}
	return withLength(protobufEvent(kind, object))
}

// UseMessages has events rendered for a connection that itself marks where each ends. It says whether they are text.
func (f *Format) UseMessages() (text bool) {
	f.inMessages = true
	return !f.protobuf()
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
	object, err := f.object(literal(text), f.takeColumns())
	return f.event(watch.Bookmark, object), err
}

// literal is an Object that is at hand.
type literal []byte

func (l literal) Size() int             { return len(l) }
func (l literal) JSON() ([]byte, error) { return l, nil }

func (l literal) Protobuf(encode func([]byte) ([]byte, error)) ([]byte, error) { return encode(l) }

func (l literal) ProtobufSize(encode func([]byte) ([]byte, error)) (int, error) {
	encoded, err := encode(l)
	return len(encoded), err
}
