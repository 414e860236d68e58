package promise

import (
	"hash/maphash"
	"strings"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/watch"
)

// Object stands for an object's JSON, which a long run could not keep for every read.
type Object struct {
	Name, UID string
	Version   uint64
	// Sum leaves out the version, which a deletion replaces, and the kind, which a list's items lack.
	Sum uint64
}

var sumSeed = maphash.MakeSeed()

// ParseObject reads an object as a client that asked for a form gets it.
func ParseObject(text string, form Form) Object {
	text = strings.TrimSpace(text)
	metadata := gjson.Get(text, "metadata")
	version := gjson.Get(metadata.Raw, "resourceVersion")
	content := text[metadata.Index:]
	if form != Full {
		content = metadata.Raw
	}
	var sum maphash.Hash
	sum.SetSeed(sumSeed)
	sum.WriteString(content[:version.Index])
	sum.WriteString(content[version.Index+len(version.Raw):])
	// The clones let go of the answer that the text is part of.
	return Object{strings.Clone(metadata.Get("name").Str), strings.Clone(metadata.Get("uid").Str), version.Uint(), sum.Sum64()}
}

// State has objects by name.
type State map[string]Object

// Apply changes the state as an event says.
func (s State) Apply(e Event) {
	switch e.Type {
	case watch.Added, watch.Modified:
		s[e.Name] = e.Object
	case watch.Deleted:
		delete(s, e.Name)
	}
}
