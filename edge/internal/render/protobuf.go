package render

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"
	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	kubejson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/internal/record"
)

// The apiserver's protobuf is a magic number and a runtime.Unknown around the
// object's message. Envelopes, lists and events are framed here, so that each
// object's own message is made once and then only copied.
const magic = "k8s\x00"

type message interface{ Marshal() ([]byte, error) }

func marshalFrom(text []byte, into message) ([]byte, error) {
	if err := kubejson.Unmarshal(text, into); err != nil {
		return nil, err
	}
	return into.Marshal()
}

// message returns an object's message, and the kind that it is of.
func (f *Format) message(r *record.Record) (schema.GroupVersionKind, []byte, error) {
	if f.as != "" {
		encoded, err := marshalFrom(Pieces{[]byte(`{"metadata":`), metadataOf(r.JSON), closing}.join(), &metav1.PartialObjectMetadata{})
		return f.metaKind(asPartial), encoded, err
	}
	if cached := r.Protobuf.Load(); cached != nil {
		return f.kind(), *cached, nil
	}
	object, ok := newObject(f.kind()).(message)
	if !ok {
		return f.kind(), nil, ErrNoSchema
	}
	encoded, err := marshalFrom(r.JSON, object)
	if err == nil {
		r.Protobuf.Store(&encoded)
	}
	return f.kind(), encoded, err
}

// fieldHead is what precedes a field of this length.
func fieldHead(to []byte, number protowire.Number, length int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(to, number, protowire.BytesType), uint64(length)) //nolint:gosec // a length
}

func stringField(to []byte, number protowire.Number, value string) []byte {
	return append(fieldHead(to, number, len(value)), value...)
}

var envelopeTail = stringField(stringField(nil, 3, ""), 4, "")

func envelope(kind schema.GroupVersionKind, raw Pieces) Pieces {
	typeMeta := stringField(stringField(nil, 1, kind.GroupVersion().String()), 2, kind.Kind)
	head := fieldHead(stringField([]byte(magic), 1, string(typeMeta)), 2, raw.Len())
	return slices.Concat(Pieces{head}, raw, Pieces{envelopeTail})
}

func (f *Format) protobufList(records []*record.Record, meta metav1.ListMeta) (Pieces, error) {
	encoded, err := meta.Marshal()
	if err != nil {
		return nil, err
	}
	raw := append(make(Pieces, 0, 2*len(records)+1), stringField(nil, 1, string(encoded)))
	heads := make([]byte, 0, len(records)*(1+binary.MaxVarintLen32))
	for _, r := range records {
		_, item, err := f.message(r)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", r.Key, err)
		}
		start := len(heads)
		heads = fieldHead(heads, 2, len(item))
		raw = append(raw, heads[start:], item)
	}
	if f.as != "" {
		return envelope(f.metaKind(asPartialList), raw), nil
	}
	return envelope(f.gvr.GroupVersion().WithKind(f.resource.ListKind), raw), nil
}

func protobufEvent(kind watch.EventType, object Pieces) Pieces {
	extension := fieldHead(nil, 1, object.Len())
	head := append(fieldHead(stringField(nil, 1, string(kind)), 2, len(extension)+object.Len()), extension...)
	length := binary.BigEndian.AppendUint32(nil, uint32(len(head)+object.Len())) //nolint:gosec // objects are bounded
	return append(Pieces{length, head}, object...)
}

func protobufDocument(text []byte) (Pieces, error) {
	kind := schema.FromAPIVersionAndKind(gjson.GetBytes(text, "apiVersion").Str, gjson.GetBytes(text, "kind").Str)
	known := kind
	if known.Version == "" { // the oldest discovery documents name no version
		known.Version = "v1"
	}
	object, ok := newObject(known).(message)
	if !ok {
		return nil, ErrNoSchema
	}
	encoded, err := marshalFrom(text, object)
	return envelope(kind, Pieces{encoded}), err
}

// emptyObject is the object of a bookmark. For a built-in kind, it has that kind's empty fields.
func emptyObject(kind schema.GroupVersionKind, meta metav1.ObjectMeta) ([]byte, error) {
	bare := &metav1.PartialObjectMetadata{ObjectMeta: meta}
	bare.SetGroupVersionKind(kind)
	text, err := json.Marshal(bare)
	typed := newObject(kind)
	if err != nil || typed == nil {
		return text, err
	}
	if err := json.Unmarshal(text, typed); err != nil {
		return nil, err
	}
	return json.Marshal(typed)
}
