package store

import (
	"encoding/binary"
	"strings"
	"sync/atomic"

	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// objectOverhead is an Object's own size and its place in an index.
const objectOverhead = 144

// Object is one version of an object, without its body. Its fields never change.
type Object struct {
	// Key is namespace/name, or the name alone.
	Key, UID, Node string
	Labels         record.Labels
	Version        uint64
	// Digest and Size are those of the body, which is the apiserver's JSON.
	Digest protocol.Digest
	Size   int

	// ProtobufSize is the length of the body in that encoding, once that has been found.
	ProtobufSize atomic.Int32
}

// ObjectOf describes a record. The result does not keep the record's JSON alive.
func ObjectOf(r *record.Record) *Object {
	o := Object{Key: r.Key, UID: r.UID, Node: r.Node, Labels: r.PackedLabels(), Version: r.Version, Digest: r.Digest, Size: r.Size()}
	packed, _ := decodeObject(o.encode()) // it has just been encoded
	return packed
}

// Memory is what the object takes in an index, and 0 for no object.
func (o *Object) Memory() int64 {
	if o == nil {
		return 0
	}
	return int64(objectOverhead + len(o.Key) + len(o.UID) + len(o.Node) + len(o.Labels))
}

// Names splits the key.
func (o *Object) Names() (namespace, name string) { return splitKey(o.Key) }

func splitKey(key string) (namespace, name string) {
	if namespace, name, found := strings.Cut(key, "/"); found {
		return namespace, name
	}
	return "", key
}

//nolint:gosec // lengths
func (o *Object) encode() []byte {
	out := make([]byte, 0, o.Memory())
	for _, number := range [...]uint64{o.Digest[0], o.Digest[1], o.Version, uint64(o.Size), uint64(len(o.Key)), uint64(len(o.UID)), uint64(len(o.Node))} {
		out = binary.AppendUvarint(out, number)
	}
	return append(out, o.Key+o.UID+o.Node+string(o.Labels)...)
}

// decodeObject lets the object's strings share one allocation.
func decodeObject(encoded []byte) (*Object, error) {
	var numbers [7]uint64
	for i := range numbers {
		number, n := binary.Uvarint(encoded)
		if n <= 0 {
			return nil, seal.ErrDamaged
		}
		numbers[i], encoded = number, encoded[n:]
	}
	o := &Object{Digest: protocol.Digest{numbers[0], numbers[1]}, Version: numbers[2], Size: int(min(numbers[3], protocol.MaxObject))} //nolint:gosec // bounded right here
	text := string(encoded)
	key, uid, node := numbers[4], numbers[5], numbers[6]
	if size := uint64(len(text)); key > size || uid > size-key || node > size-key-uid {
		return nil, seal.ErrDamaged
	}
	o.Key, o.UID, o.Node, o.Labels = text[:key], text[key:][:uid], text[key+uid:][:node], record.Labels(text[key+uid+node:])
	return o, nil
}
