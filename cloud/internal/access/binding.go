package access

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// binding is an object that a grant ends with.
type binding struct {
	satoken.Object
	namespace string
	// node is where a pod must be.
	node string
}

func bindingsOf(node string, c caller) []binding {
	bindings := make([]binding, len(c.Bound))
	for i, object := range c.Bound {
		b := &bindings[i]
		b.Object = object
		if object.Resource != "nodes" {
			b.namespace = c.Namespace
		}
		if object.Resource == "pods" {
			b.node = node
		}
	}
	return bindings
}

// place is where bound objects are. The cloud may read all of them, or none.
type place struct{ resource, namespace string }

func (b binding) place() place { return place{b.Resource, b.namespace} }

func (p place) gvr() schema.GroupVersionResource {
	return schema.GroupVersionResource{Version: "v1", Resource: p.resource}
}

func (b binding) key() string { return record.Key(b.namespace, b.Name) }

// judge returns CallerGone unless the object is still the one that the token was bound to.
func (b binding) judge(object *dynamiccontroller.Object) error {
	if object == nil || b.UID != "" && object.UID != b.UID {
		return protocol.CallerGone.Because(fmt.Sprintf("%s %q is gone", b.Resource, b.key()))
	}
	if satoken.EndedByDeletion(object.Deletion, time.Now()) {
		return protocol.CallerGone.Because(fmt.Sprintf("%s %q is being deleted", b.Resource, b.key()))
	}
	if b.node != "" && object.Node != "" && object.Node != b.node {
		return protocol.CallerGone.Because(fmt.Sprintf("pod %q is on another node", b.key()))
	}
	return nil
}
