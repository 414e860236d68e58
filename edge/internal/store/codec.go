package store

import (
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
	"slices"

	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// maskedBytes covers the part of a body that can lie in a page beside other rows. SQLite zeroes what it
// deletes, but not the copies that it leaves when it moves rows between pages. Masked with the body's
// digest, such a copy is unreadable once no view has the digest.
const maskedBytes = 4 << 10

// codec turns values into the columns of format 2, and back.
type codec struct{ key seal.Key }

func digestBytes(d protocol.Digest) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(make([]byte, 0, 16), d[0]), d[1])
}

func (c codec) bodyID(d protocol.Digest) int64 {
	return int64(binary.BigEndian.Uint64(c.key.Name(digestBytes(d)))) //nolint:gosec // any number will do
}

func mask(body, digest []byte) {
	block, _ := aes.NewCipher(digest) // a digest has a key's length
	head := body[:min(len(body), maskedBytes)]
	cipher.NewCTR(block, make([]byte, aes.BlockSize)).XORKeyStream(head, head) // a digest masks one content only
}

func (c codec) sealBody(json []byte, d protocol.Digest) []byte {
	const checksumRoom = 4
	body, digest := append(make([]byte, 0, len(json)+checksumRoom), json...), digestBytes(d)
	mask(body, digest)
	return c.key.Seal(body, digest)
}

// openBody overwrites sealed.
func (c codec) openBody(sealed []byte, d protocol.Digest) ([]byte, error) {
	digest := digestBytes(d)
	body, err := c.key.Open(sealed, digest)
	if err == nil {
		mask(body, digest)
	}
	return body, err
}

// readBody returns nil for one that the table lacks.
func (c codec) readBody(from *connection, d protocol.Digest) ([]byte, error) {
	sealed, err := from.blob(selectBody, c.bodyID(d))
	if sealed == nil || err != nil {
		return nil, err
	}
	return c.openBody(sealed, d)
}

// memberKey begins with a digest of the namespace, so that the members in one can be read without the others.
func (c codec) memberKey(key string) []byte {
	namespace, _ := splitKey(key)
	return slices.Concat(c.namespaceKey(namespace), c.key.Name([]byte(key)))
}

func (c codec) namespaceKey(namespace string) []byte { return c.key.Name([]byte(namespace + "/"))[:4] }

func (c codec) sealObject(o *Object, memberKey []byte) []byte {
	return c.key.Seal(o.encode(), memberKey)
}

func (c codec) openObject(sealed, memberKey []byte) (*Object, error) {
	encoded, err := c.key.Open(sealed, memberKey)
	if err != nil {
		return nil, err
	}
	return decodeObject(encoded)
}
