package apiserver

import (
	"encoding/json"
	"maps"
	"slices"
	"strconv"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// object is immutable once it is stored.
type object struct {
	meta metav1.ObjectMeta
	// content has the members besides kind, apiVersion and metadata.
	content map[string]json.RawMessage
	// item is the JSON as a list has it, without its kind. metadata is part of it.
	item, metadata []byte
}

func parseObject(text []byte) (*object, error) {
	o := &object{}
	if err := json.Unmarshal(text, &o.content); err != nil {
		return nil, err
	}
	err := json.Unmarshal(o.content["metadata"], &o.meta)
	for _, member := range []string{"kind", "apiVersion", "metadata"} {
		delete(o.content, member)
	}
	return o, err
}

func (o *object) key() string { return o.meta.Namespace + "/" + o.meta.Name }

// at returns the object with a version, and its JSON.
func (o *object) at(version uint64) *object {
	next := &object{meta: o.meta, content: o.content}
	next.meta.ResourceVersion = strconv.FormatUint(version, 10)
	next.metadata = encode(next.meta)
	next.item = append([]byte(`{"metadata":`), next.metadata...)
	for _, member := range slices.Sorted(maps.Keys(o.content)) {
		next.item = append(append(next.item, `,"`+member+`":`...), o.content[member]...)
	}
	next.item = append(next.item, '}')
	return next
}

// Get and Has make an object the fields that a selector looks at.
func (o *object) Get(field string) string {
	switch field {
	case "metadata.name":
		return o.meta.Name
	case "metadata.namespace":
		return o.meta.Namespace
	}
	return gjson.GetBytes(o.item, field).Str
}

func (o *object) Has(string) bool { return true }

func encode[T any](value T) []byte {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err) // the API's types all have JSON
	}
	return text
}
