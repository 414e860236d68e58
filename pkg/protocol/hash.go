package protocol

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math"
)

// Digest identifies a set of objects: the sum, half by half, of the digests of
// its members. So it follows changes without being computed anew.
type Digest [2]uint64

// DigestOf is the digest of one object. It covers all of the JSON, because a
// restored cluster can give the same key, UID and version to other content.
func DigestOf(json []byte) Digest {
	sum := sha256.Sum256(json)
	return Digest{binary.BigEndian.Uint64(sum[:8]), binary.BigEndian.Uint64(sum[8:16])}
}

// Plus is the digest of the set with o's objects added.
func (d Digest) Plus(o Digest) Digest { return Digest{d[0] + o[0], d[1] + o[1]} }

// Minus is the digest of the set with o's objects removed.
func (d Digest) Minus(o Digest) Digest { return Digest{d[0] - o[0], d[1] - o[1]} }

// Hash is the short form of a digest, by which frames refer to objects and runs.
func (d Digest) Hash() uint64 { return d[0] }

// Check is the shortest form, by which a Patch's result is checked.
func (d Digest) Check() uint32 { return uint32(d[0] & math.MaxUint32) }

// EndsRun says whether the object with this key is the last of its run. Runs
// average sixteen objects in key order. As only keys set their ends, both sides
// cut alike without talking, and a change disturbs no other run.
func EndsRun(key string) bool { return crc32.ChecksumIEEE([]byte(key))%16 == 0 }

// Sum identifies a description. That of no description is 0.
func (r *Resource) Sum() uint64 {
	if r == nil {
		return 0
	}
	return DigestOf(must(encoding.Marshal(r))).Hash()
}

// Hash identifies a document.
func (d Document) Hash() uint64 { return DigestOf(must(encoding.Marshal(d))).Hash() }

// Hashes travels as one byte string, eight bytes a hash.
type Hashes []uint64

// MarshalBinary implements encoding.BinaryMarshaler.
func (h Hashes) MarshalBinary() ([]byte, error) {
	out := make([]byte, 0, 8*len(h))
	for _, v := range h {
		out = binary.BigEndian.AppendUint64(out, v)
	}
	return out, nil
}

// UnmarshalBinary implements encoding.BinaryUnmarshaler.
func (h *Hashes) UnmarshalBinary(data []byte) error {
	if len(data)%8 != 0 {
		return errors.New("list of hashes ends inside a hash")
	}
	*h = make(Hashes, len(data)/8)
	for i := range *h {
		(*h)[i] = binary.BigEndian.Uint64(data[8*i:])
	}
	return nil
}
