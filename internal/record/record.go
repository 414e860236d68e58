// Package record holds an object as both sides keep it: the apiserver's own JSON,
// never re-encoded, beside the little that is needed to select and compare it.
package record

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// ErrVersion marks a resourceVersion that is no number, which aggregated APIs may give.
var ErrVersion = errors.New("resourceVersion is not a positive number")

// Record is one version of one object. Its content never changes.
type Record struct {
	selector.Object
	// Key is namespace/name, or the name alone. Lists are in its byte order, as in etcd.
	Key     string
	UID     string
	Version uint64
	Digest  protocol.Digest
	// MetadataSize is the length of that member of the JSON.
	MetadataSize int
}

// Parse makes a record of valid JSON, which the caller must not change afterwards.
func Parse(json []byte) (*Record, error) {
	// The record's strings point into its JSON, which saves a copy of each.
	text := unsafe.String(unsafe.SliceData(json), len(json)) //nolint:gosec // the bytes never change
	r := &Record{Object: selector.Object{JSON: json}, Digest: protocol.DigestOf(json)}
	var version gjson.Result
	metadata := gjson.Get(text, "metadata")
	r.MetadataSize = len(metadata.Raw)
	metadata.ForEach(func(name, value gjson.Result) bool {
		switch name.Str {
		case "name":
			r.Name = value.Str
		case "namespace":
			r.Namespace = value.Str
		case "uid":
			r.UID = value.Str
		case "resourceVersion":
			version = value
		case "labels":
			r.Labels = map[string]string{}
			value.ForEach(func(k, v gjson.Result) bool {
				r.Labels[k.Str] = v.Str
				return true
			})
		}
		return true
	})
	if r.Name == "" {
		return nil, errors.New("object has no name")
	}
	r.Key = Key(r.Namespace, r.Name)
	r.Node = gjson.Get(text, selector.NodeField).String()
	var err error
	if r.Version, err = ParseVersion(version.Str); err != nil {
		return nil, fmt.Errorf("object %q: %w", r.Key, err)
	}
	return r, nil
}

// Identify returns an object's key and version without making a record. A version that is no number comes as 0.
func Identify(json []byte) (key string, version uint64) {
	metadata := gjson.GetBytes(json, "metadata")
	version, _ = ParseVersion(metadata.Get("resourceVersion").Str)
	return Key(metadata.Get("namespace").Str, metadata.Get("name").Str), version
}

// ParseVersion reads a resourceVersion that the cluster gave.
func ParseVersion(text string) (uint64, error) {
	version, err := strconv.ParseUint(text, 10, 64)
	if err != nil || version == 0 {
		return 0, fmt.Errorf("%w: %q", ErrVersion, text)
	}
	return version, nil
}

// Key returns an object's key in memory of its own, so that a map keyed by it pins no JSON.
func Key(namespace, name string) string {
	if namespace == "" {
		return strings.Clone(name)
	}
	return namespace + "/" + name
}

// At returns an object's JSON with another resourceVersion, as a DELETED event carries it.
func At(json []byte, version uint64) []byte {
	old := gjson.GetBytes(json, "metadata.resourceVersion")
	return slices.Concat(json[:old.Index], []byte(`"`+strconv.FormatUint(version, 10)+`"`), json[old.Index+len(old.Raw):])
}

// Metadata returns the object with nothing but its type and its metadata.
func (r *Record) Metadata() *Record {
	partial, _ := Parse(MetadataOf(r.JSON)) // its metadata has been parsed before
	return partial
}

// MetadataOf is Metadata for an object's JSON.
func MetadataOf(json []byte) []byte {
	return []byte(gjson.GetBytes(json, "{kind,apiVersion,metadata}").Raw)
}

// In says whether the record exists and is in a scope.
func (r *Record) In(m *selector.Matcher) bool { return r != nil && m.Matches(&r.Object) }

// Size is the length of the JSON, and 0 for no record.
func (r *Record) Size() int {
	if r == nil {
		return 0
	}
	return len(r.JSON)
}

// Fingerprint implements Member.
func (r *Record) Fingerprint() (string, protocol.Digest) { return r.Key, r.Digest }
