// Package issuer names the documents of the issuer of service accounts' tokens, and
// the record by which the cloud tells nodes who may read them.
package issuer

import (
	"encoding/json"
	"strings"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// ConfigurationPath is the document that leads to the keys.
	ConfigurationPath = "/.well-known/openid-configuration"
	// ReadersPath is the Document that holds Readers. No request has such a path, so no release of the edge serves it.
	ReadersPath = "metarelay:issuer-readers"
	// CacheControl is the apiserver's header on both documents.
	CacheControl = "public, max-age=3600"
)

// Paths are all that a request can have. An authorizer takes one with a trailing slash for another.
func Paths() []string {
	return []string{ConfigurationPath, ConfigurationPath + "/", protocol.KeysPath, protocol.KeysPath + "/"}
}

// ContentType is the apiserver's for one of Paths.
func ContentType(path string) string {
	if strings.HasPrefix(path, protocol.KeysPath) {
		return "application/jwk-set+json"
	}
	return "application/json"
}

// Class is a kind of caller, by the name of the group that the apiserver puts them in.
type Class string

// Each caller is of one class.
const (
	ServiceAccounts Class = "system:serviceaccounts"
	OtherUsers      Class = "system:authenticated"
	Anonymous       Class = "system:unauthenticated"
)

// Access is a class of callers at one of Paths.
type Access struct {
	Path  string `json:"path"`
	Class Class  `json:"class"`
}

// Readers is what the apiserver allows to a whole class.
type Readers []Access

// Document returns the record as it travels.
func (r Readers) Document() protocol.Document {
	body, _ := json.Marshal(r) //nolint:errchkjson // plain fields only
	return protocol.Document{Path: ReadersPath, ContentType: "application/json", Body: body}
}

// ParseReaders allows nothing if the record is missing or damaged.
func ParseReaders(body []byte) Readers {
	var r Readers
	if json.Unmarshal(body, &r) != nil {
		return nil
	}
	return r
}
