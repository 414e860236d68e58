package site

import (
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
)

// PrivateKeyHeader is in every private key that is stored as plain PEM.
const PrivateKeyHeader = "PRIVATE KEY-"

// KeyFlag writes a key file, and returns the edge's flag for it.
func (s *Site) KeyFlag(content string) string {
	s.T.Helper()
	path := filepath.Join(s.T.TempDir(), "key")
	s.Must(os.WriteFile(path, []byte(content), 0o600))
	return "--encryption-key-file=" + path
}

// Keys returns the secret part of each key in a plain data directory, as bytes and as it is in PEM.
func (f Files) Keys() []string {
	// In PKCS #8 and in SEC 1 alike, these bytes come before the 32 that are secret.
	const before, size = "\x02\x01\x01\x04\x20", 32
	var keys []string
	if key, ok := f["callers.key"]; ok {
		keys = append(keys, string(key))
	}
	for _, content := range f {
		for block, rest := pem.Decode(content); block != nil; block, rest = pem.Decode(rest) {
			if _, secret, found := strings.Cut(string(block.Bytes), before); found && strings.HasSuffix(block.Type, "PRIVATE KEY") {
				firstLine := strings.Split(string(pem.EncodeToMemory(block)), "\n")[1]
				keys = append(keys, secret[:size], firstLine[len(firstLine)-pieceSize:])
			}
		}
	}
	return keys
}
