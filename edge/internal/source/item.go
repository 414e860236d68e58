package source

import (
	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
)

// Item is one object of an answer. Its body is read only when it is asked for, and is not kept.
type Item struct {
	// json is set for an object that is in no view.
	json []byte

	bodies *store.Bodies
	reader *catalog.Reader
	object *store.Object
	// version differs from the object's in a DELETED event.
	version uint64
	room    *store.Room
}

// Borrow lets the item's body be made in a room. It is then valid only until the next one is asked for.
func (i *Item) Borrow(room *store.Room) { i.room = room }

// ItemOf returns an item that is not from a view.
func ItemOf(json []byte) Item { return Item{json: json} }

// Size is about the length of the JSON.
func (i Item) Size() int {
	if i.object == nil {
		return len(i.json)
	}
	return i.object.Size
}

// InView says that the item is only a reference. Any other has its JSON, which in an event is valid only until the next.
func (i Item) InView() bool { return i.object != nil }

// Identify returns the object's key and resourceVersion.
func (i Item) Identify() (key string, version uint64) {
	if i.object == nil {
		return record.Identify(i.json)
	}
	return i.object.Key, i.version
}

// JSON returns the object as the apiserver wrote it. The caller must not change that.
func (i Item) JSON() ([]byte, error) {
	if i.object == nil {
		return i.json, nil
	}
	json, err := i.bodies.JSONIn(i.room, i.object)
	if err != nil {
		i.reader.Failed(i.object, err)
		return nil, err
	}
	if i.version == i.object.Version {
		return json, nil
	}
	return record.At(json, i.version), nil
}

// Protobuf returns what encode makes of the JSON. For an object in a view, that is made once while memory lasts.
func (i Item) Protobuf(encode func(json []byte) ([]byte, error)) ([]byte, error) {
	if i.object != nil && i.version == i.object.Version {
		encoded, err := i.bodies.Encoded(i.room, i.object, store.Protobuf, encode)
		if err != nil {
			i.reader.Failed(i.object, err)
		}
		return encoded, err
	}
	json, err := i.JSON()
	if err != nil {
		return nil, err
	}
	return encode(json)
}

// ProtobufSize returns the length of Protobuf, which is remembered for longer than that.
func (i Item) ProtobufSize(encode func(json []byte) ([]byte, error)) (int, error) {
	remembered := i.object != nil && i.version == i.object.Version
	if remembered && i.object.ProtobufSize.Load() != 0 {
		return int(i.object.ProtobufSize.Load()), nil
	}
	encoded, err := i.Protobuf(encode)
	if remembered {
		i.object.ProtobufSize.Store(int32(len(encoded))) //nolint:gosec // objects are bounded
	}
	return len(encoded), err
}
