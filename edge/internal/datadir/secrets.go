package datadir

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
)

// The files that hold private keys.
const (
	NodeKey       = "node.key"
	CallersKey    = "callers.key"
	ServingKey    = "serving.pem"
	SelfSignedKey = "self-signed.pem"
	NodeCA        = "node-ca.pem"
	TokensKey     = "tokens.key"
)

// Usage has what the link has cost, and so the names of views and callers.
const Usage = "usage.json"

var secrets = []string{CallersKey, NodeKey, ServingKey, SelfSignedKey, NodeCA, TokensKey, Usage}

// An encrypted file is this line, the ID of its key, and its sealed content.
const encryptedMark = "metarelay encrypted\n"

func split(content []byte) (keyID uint32, sealed []byte) {
	rest, encrypted := bytes.CutPrefix(content, []byte(encryptedMark))
	if !encrypted || len(rest) < 4 {
		return 0, nil
	}
	return binary.BigEndian.Uint32(rest), rest[4:]
}

func (d *Dir) encrypt(name string, content []byte) []byte {
	if d.key.ID() == 0 || !slices.Contains(secrets, name) {
		return content
	}
	return slices.Concat(binary.BigEndian.AppendUint32([]byte(encryptedMark), d.key.ID()), d.key.Seal(slices.Clone(content), []byte(name)))
}

// decrypt returns a damaged file as an empty one.
func (d *Dir) decrypt(name string, content []byte) []byte {
	keyID, sealed := split(content)
	if keyID == 0 {
		return content
	}
	plain, err := d.key.Open(sealed, []byte(name))
	if err != nil {
		return []byte{}
	}
	return plain
}

// CheckKey takes the key if any secret is encrypted with it, or none is at all.
func (d *Dir) CheckKey() (refusal error) {
	for _, name := range secrets {
		content, _ := d.readFile(name) // whoever needs the file will be told
		if keyID, _ := split(content); keyID != 0 {
			if refusal = d.key.Check(keyID); refusal == nil {
				return nil
			}
		}
	}
	return refusal
}

// EncryptSecrets encrypts those that were written without a key.
func (d *Dir) EncryptSecrets() error {
	for _, name := range secrets {
		content, err := d.readFile(name)
		if keyID, _ := split(content); err == nil && len(content) > 0 && keyID == 0 && d.key.ID() != 0 {
			err = d.Write(name, content)
		}
		// The node can do without its usage, whose ledger tells of the trouble.
		if err != nil && d.key.ID() != 0 && name != Usage {
			return fmt.Errorf("cannot encrypt %s: %w", d.Path(name), err)
		}
	}
	return nil
}
