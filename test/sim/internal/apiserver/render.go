package apiserver

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func (r *resource) typed(o *object) []byte {
	return slices.Concat(fmt.Appendf(nil, `{"kind":%q,"apiVersion":%q,`, r.kind, r.apiVersion()), o.item[1:])
}

func partial(o *object) []byte {
	return fmt.Appendf(nil, `{"kind":"PartialObjectMetadata","apiVersion":"meta.k8s.io/v1","metadata":%s}`, o.metadata)
}

// wants looks only at the first type that the client accepts.
func (c *call) wants(kind string) bool {
	first, _, _ := strings.Cut(c.r.Header.Get("Accept"), ",")
	return strings.Contains(first, ";as="+kind)
}

func (c *call) renderObject(o *object) []byte {
	switch {
	case c.wants("Table"):
		return c.renderList([]*object{o}, metav1.ListMeta{ResourceVersion: o.meta.ResourceVersion})
	case c.wants("PartialObjectMetadata"):
		return partial(o)
	}
	return c.resource.typed(o)
}

func (c *call) renderList(objects []*object, meta metav1.ListMeta) []byte {
	kind, version, member := c.resource.kind+"List", c.resource.apiVersion(), `"items"`
	item := func(o *object) []byte { return o.item }
	switch {
	case c.wants("Table"):
		kind, version, member = "Table", "meta.k8s.io/v1", `"columnDefinitions":[{"name":"Name","type":"string","format":"name","description":"","priority":0}],"rows"`
		item = func(o *object) []byte { return fmt.Appendf(nil, `{"cells":[%q],"object":%s}`, o.meta.Name, partial(o)) }
	case c.wants("PartialObjectMetadataList"):
		kind, version, item = "PartialObjectMetadataList", "meta.k8s.io/v1", partial
	}
	items := make([][]byte, len(objects))
	for i, o := range objects {
		items[i] = item(o)
	}
	return fmt.Appendf(nil, `{"kind":%q,"apiVersion":%q,"metadata":%s,%s:[%s]}`, kind, version, encode(meta), member, bytes.Join(items, []byte(",")))
}
