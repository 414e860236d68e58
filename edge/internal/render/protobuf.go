package render

import (
	"encoding/binary"
	"encoding/json"
	"slices"

	"github.com/tidwall/gjson"
	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	kubejson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/watch"
)

// The apiserver's protobuf is a magic number and a runtime.Unknown around the
// object's message. Envelopes, lists and events are framed here, so that each
// object's own message can be cached, and a list is never whole in memory.
const magic = "k8s\x00"

type message interface{ Marshal() ([]byte, error) }

func marshalFrom(text []byte, into message) ([]byte, error) {
	if err := kubejson.Unmarshal(text, into); err != nil {
		return nil, err
	}
	return into.Marshal()
}

// message returns an object's message, and the kind that it is of.
func (f *Format) message(o Object) (schema.GroupVersionKind, []byte, error) {
	if f.as == "" {
		encoded, err := o.Protobuf(f.encoder())
		return f.kind(), encoded, err
	}
	object, err := o.JSON()
	if err == nil {
		object, err = marshalFrom(Pieces{[]byte(`{"metadata":`), metadataOf(object), closing}.join(), &metav1.PartialObjectMetadata{})
	}
	return f.metaKind(asPartial), object, err
}

func (f *Format) messageSize(o Object) (int, error) {
	if f.as == "" {
		return o.ProtobufSize(f.encoder())
	}
	_, message, err := f.message(o)
	return len(message), err
}

// encoder binds encode once, which spares each item an allocation.
func (f *Format) encoder() func([]byte) ([]byte, error) {
	if f.boundEncode == nil {
		f.boundEncode = f.encode
	}
	return f.boundEncode
}

func (f *Format) encode(json []byte) ([]byte, error) {
	object, ok := newObject(f.kind()).(message)
	if !ok {
		return nil, ErrNoSchema
	}
	return marshalFrom(json, object)
}

// fieldHead is what precedes a field of this length.
func fieldHead(to []byte, number protowire.Number, length int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(to, number, protowire.BytesType), uint64(length)) //nolint:gosec // a length
}

func stringField(to []byte, number protowire.Number, value string) []byte {
	return append(fieldHead(to, number, len(value)), value...)
}

var envelopeTail = stringField(stringField(nil, 3, ""), 4, "")

func envelopeHead(kind schema.GroupVersionKind, length int) []byte {
	typeMeta := stringField(stringField(nil, 1, kind.GroupVersion().String()), 2, kind.Kind)
	return fieldHead(stringField([]byte(magic), 1, string(typeMeta)), 2, length)
}

func envelope(kind schema.GroupVersionKind, raw Pieces) Pieces {
	return slices.Concat(Pieces{envelopeHead(kind, raw.Len())}, raw, Pieces{envelopeTail})
}

// writeProtobufList goes through the items twice, as the envelope begins with their length.
func (f *Format) writeProtobufList(out Out, list List) error {
	const itemsField = 2
	meta, err := list.Meta.Marshal()
	if err != nil {
		return err
	}
	meta = stringField(nil, 1, string(meta))
	length := len(meta)
	var present Object
	measure := func() error {
		size, err := f.messageSize(present)
		length += protowire.SizeTag(itemsField) + protowire.SizeBytes(size)
		return err
	}
	err = list.Each(func(o Object) error {
		present = o
		return out.Work(f.Memory(o), measure)
	})
	if err != nil {
		return err
	}
	kind := f.gvr.GroupVersion().WithKind(f.resource.ListKind)
	if f.as != "" {
		kind = f.metaKind(asPartialList)
	}
	if err := out.Add(Pieces{envelopeHead(kind, length), meta}); err != nil {
		return err
	}
	var head []byte
	produce := func() (Pieces, error) {
		_, item, err := f.message(present)
		head = fieldHead(head[:0], itemsField, len(item))
		return Pieces{head, item}, err
	}
	err = list.Each(func(o Object) error {
		present = o
		return out.AddMade(f.Memory(o), produce)
	})
	if err != nil {
		return err
	}
	return out.Add(Pieces{envelopeTail})
}

func protobufEvent(kind watch.EventType, object Pieces) Pieces {
	extension := fieldHead(nil, 1, object.Len())
	head := append(fieldHead(stringField(nil, 1, string(kind)), 2, len(extension)+object.Len()), extension...)
	return append(Pieces{head}, object...)
}

func withLength(event Pieces) Pieces {
	length := binary.BigEndian.AppendUint32(nil, uint32(event.Len())) //nolint:gosec // objects are bounded
	return append(Pieces{length}, event...)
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
