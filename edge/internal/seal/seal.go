// Package seal protects what the node writes to disk. With a key it encrypts, and without one it only detects damage.
package seal

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/metarelay/metarelay/internal/command"
)

const shortestKey = 16

// ErrDamaged means that data is not what was sealed.
var ErrDamaged = errors.New("the stored data is damaged")

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Key seals and opens. The zero Key does not encrypt.
type Key struct {
	id     uint32
	naming [32]byte
	aead   cipher.AEAD
}

// ReadKey derives a key from a file's content, less the white space and the byte order mark around it.
func ReadKey(path string) (Key, error) {
	text, err := command.ReadSmallFile(path)
	if err != nil {
		return Key{}, err
	}
	secret := bytes.TrimSpace(text)
	if len(secret) < shortestKey {
		return Key{}, fmt.Errorf("%s has %d bytes, and a key needs at least %d: make one with `head -c 32 /dev/urandom`", path, len(secret), shortestKey)
	}
	return NewKey(secret)
}

// NewKey derives a key from a secret.
func NewKey(secret []byte) (Key, error) {
	derived, err := hkdf.Key(sha256.New, secret, nil, "metarelay data directory", 32+32+4)
	if err != nil {
		return Key{}, err
	}
	block, err := aes.NewCipher(derived[:32])
	if err != nil {
		return Key{}, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	return Key{id: binary.BigEndian.Uint32(derived[64:])>>1 | 1, naming: [32]byte(derived[32:64]), aead: aead}, err
}

// ID tells keys apart without giving them away. It is below 2^31, and 0 for no key.
func (k Key) ID() uint32 { return k.id }

// Check says why this key cannot open what the key with an ID has sealed. Any key can take over what is not encrypted.
func (k Key) Check(id uint32) error {
	switch {
	case id == 0 || id == k.id:
		return nil
	case k.id == 0:
		return errors.New("it is encrypted: pass the same --encryption-key-file as before")
	}
	return errors.New("it is encrypted with another key than the one in --encryption-key-file")
}

// Name is a keyed digest, by which something can be found without being named. Being half
// of a hash, it cannot be extended, so it needs none of an HMAC's work.
func (k Key) Name(of []byte) []byte {
	var room [128]byte
	sum := sha256.Sum256(append(append(room[:0], k.naming[:]...), of...))
	return bytes.Clone(sum[:16])
}

// Seal protects content, which it may overwrite. Only Open with the same context takes the result.
func (k Key) Seal(content, context []byte) []byte {
	if k.aead != nil {
		return k.aead.Seal(nil, nil, content, context) // it draws its own nonce
	}
	return binary.BigEndian.AppendUint32(content, checksum(content, context))
}

// Open undoes Seal. It may overwrite sealed.
func (k Key) Open(sealed, context []byte) ([]byte, error) {
	if k.aead != nil {
		content, err := k.aead.Open(sealed[:0], nil, sealed, context)
		if err != nil {
			return nil, ErrDamaged
		}
		return content, nil
	}
	end := len(sealed) - crc32.Size
	if end < 0 || binary.BigEndian.Uint32(sealed[end:]) != checksum(sealed[:end], context) {
		return nil, ErrDamaged
	}
	return sealed[:end:end], nil
}

func checksum(content, context []byte) uint32 {
	return crc32.Update(crc32.Checksum(context, castagnoli), castagnoli, content)
}
