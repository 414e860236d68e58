package dynamiccontroller

import (
	"bytes"
	"strings"
	"time"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// form is how much of each object a listener gets.
type form int

const (
	wholeObjects form = iota
	metadataOnly
	forms
)

// formSet says of each form whether it is meant.
type formSet [forms]bool

// entry is what a handler knows of one version of one object, whether or not anybody wants it: enough to select and compare it.
type entry struct {
	// Fixed.
	key, uid, node string
	labels         record.Labels
	// fields has the values that field selectors read, as the resource's shape arranges them.
	fields []byte
	// named is what a pod on a node names, or the claim of a PersistentVolume.
	named    string
	version  uint64
	deletion *time.Time
	digest   protocol.Digest
	sizes    [forms]int32
	// siting is nil for a resource without endpoints.
	siting *siting

	// kept is nil unless a want selects the object, or it is confined to sites. It is owned by the handler's goroutine.
	kept *kept
}

type kept struct {
	json           [forms][]byte
	metadataDigest protocol.Digest
	// replayed says that the history needs the whole object to tell of the event that brought it.
	replayed bool
}

// body is an object in one form. Without json, the digest of its metadata is unknown too.
type body struct {
	key    string
	digest protocol.Digest
	size   int
	json   []byte
}

// Fingerprint implements record.Member.
func (b body) Fingerprint() (string, protocol.Digest) { return b.key, b.digest }

func (e *entry) names() (namespace, name string) {
	if namespace, name, found := strings.Cut(e.key, "/"); found {
		return namespace, name
	}
	return "", e.key
}

// in says whether the entry exists and is in a scope.
func (e *entry) in(m *selector.Matcher) bool {
	if e == nil || !m.MatchesLabels(&e.labels) {
		return false
	}
	object := selector.Object{Node: e.node, JSON: e.fields}
	object.Namespace, object.Name = e.names()
	return m.MatchesFields(&object)
}

// selectedAs says that no scope can tell two versions of an object apart.
func (e *entry) selectedAs(other *entry) bool {
	return e.node == other.node && e.labels == other.labels && bytes.Equal(e.fields, other.fields)
}

func (e *entry) has(f form) bool { return e.kept != nil && e.kept.json[f] != nil }

func (e *entry) body(f form) body {
	b := body{key: e.key, size: int(e.sizes[f])}
	if f == wholeObjects {
		b.digest = e.digest
	}
	if !e.has(f) {
		return b
	}
	b.json, b.size = e.kept.json[f], len(e.kept.json[f])
	if f == metadataOnly {
		b.digest = e.kept.metadataDigest
	}
	return b
}

// keep adds some forms, made of the object's JSON.
func (e *entry) keep(json []byte, wanted formSet) {
	if wanted == (formSet{}) {
		return
	}
	if e.kept == nil {
		e.kept = &kept{}
	}
	if wanted[wholeObjects] && !e.has(wholeObjects) {
		e.kept.json[wholeObjects] = json
	}
	if wanted[metadataOnly] && !e.has(metadataOnly) {
		e.kept.json[metadataOnly] = record.MetadataOf(json)
		e.kept.metadataDigest = protocol.DigestOf(e.kept.json[metadataOnly])
	}
}

// keepOnly lets go of the other forms.
func (e *entry) keepOnly(wanted formSet) {
	if e.split() != nil {
		return
	}
	for f := range forms {
		if e.has(f) && !wanted[f] {
			e.kept.json[f] = nil
		}
	}
	if e.keptBytes() == 0 {
		e.kept = nil
	}
}

func (e *entry) keptBytes() int {
	if e == nil || e.kept == nil {
		return 0
	}
	return len(e.kept.json[wholeObjects]) + len(e.kept.json[metadataOnly])
}

// heldBytes is all that varies in size.
func (e *entry) heldBytes() int {
	if e == nil {
		return 0
	}
	return e.keptBytes() + len(e.labels) + len(e.fields) + len(e.named) + e.split().Size()
}
