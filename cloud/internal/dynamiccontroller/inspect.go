package dynamiccontroller

import (
	"context"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/internal/podrefs"
	"github.com/metarelay/metarelay/internal/record"
)

// inspectHold is how long an Inspect counts as a user of the informer.
const inspectHold = 30 * time.Second

// Inspection lets the cloud's own jobs read a handler's entries in their own goroutines. It has no body kept,
// and holds up no event. If the resource is not being followed, it shows nothing.
type Inspection struct{ handler *CommonResourceEventHandler }

// Object is what those jobs need to know of one.
type Object struct {
	UID, Node string
	// Claim is the key of a PersistentVolume's.
	Claim string
	// Deletion is the deletionTimestamp, or zero.
	Deletion time.Time
}

// Shows says whether the resource is being followed.
func (i Inspection) Shows() bool { return i.handler != nil }

// NamedOn says whether a pod on a node names an object in its namespace.
func (i Inspection) NamedOn(node, namespace string, object podrefs.Reference) bool {
	mark := markOf(object)
	return i.Shows() && i.handler.objects.anyOn(node, func(pod *entry) bool {
		own, _ := pod.names()
		return own == namespace && strings.Contains(pod.named, mark)
	})
}

// markOf stands for a reference in an entry. No name that can be read has a slash.
func markOf(r podrefs.Reference) string { return "/" + r.Resource.Resource + "=" + r.Name + "/" }

func namedIn(resource schema.GroupResource, r *record.Record) string {
	switch {
	case resource.Group != "":
	case resource.Resource == "persistentvolumes":
		claim := gjson.GetBytes(r.JSON, "spec.claimRef")
		return record.Key(claim.Get("namespace").Str, claim.Get("name").Str)
	// A node makes its mirror pods itself, so they give it nothing.
	case resource.Resource == "pods" && r.Node != "" && !gjson.GetBytes(r.JSON, `metadata.annotations.kubernetes\.io/config\.mirror`).Exists():
		var marks []string
		for _, reference := range podrefs.Of(r.JSON) {
			if !strings.Contains(reference.Name, "/") {
				marks = append(marks, markOf(reference))
			}
		}
		return strings.Join(marks, "")
	}
	return ""
}

// Find returns the object with a key, or nil.
func (i Inspection) Find(key string) *Object {
	if i.handler == nil {
		return nil
	}
	e := i.handler.objects.find(key)
	if e == nil {
		return nil
	}
	found := &Object{UID: e.uid, Node: e.node, Claim: e.named}
	if e.deletion != nil {
		found.Deletion = *e.deletion
	}
	return found
}

// LastChange returns the version of the last event, or 0.
func (i Inspection) LastChange() uint64 {
	if i.handler == nil {
		return 0
	}
	return i.handler.lastChange.Load()
}

// Namespaces returns the namespaces to inspect one by one so as to see all that is relayed.
func (c *HandlerCenter) Namespaces() []string {
	if confined := c.limits.Namespaces(); confined != nil {
		return confined
	}
	return []string{metav1.NamespaceAll}
}

// Inspect starts the informer that has a namespace's objects if need be, and does not wait for it.
func (c *HandlerCenter) Inspect(gvr schema.GroupVersionResource, namespace string) Inspection {
	t, outside := c.targetOf(gvr, namespace)
	if outside != nil {
		return Inspection{}
	}
	ctx, cancel := context.WithCancel(c.ctx)
	time.AfterFunc(inspectHold, cancel)
	_, _, _ = c.use(ctx, t) // the caller has other ways
	return Inspection{c.readyHandler(t)}
}

// Await is Inspect that waits for an informer's first list, unless that fails or ctx ends.
func (c *HandlerCenter) Await(ctx context.Context, gvr schema.GroupVersionResource, namespace string) Inspection {
	t, outside := c.targetOf(gvr, namespace)
	if outside != nil {
		return Inspection{}
	}
	s, _, err := c.use(ctx, t)
	for err == nil {
		now := s.status.Load()
		if now.ready != nil || now.gone != nil || now.trouble != nil && now.trouble.cause != slow {
			return Inspection{now.ready}
		}
		select {
		case <-now.replaced:
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return Inspection{}
}

// Peek is Inspect for an informer that is running anyway.
func (c *HandlerCenter) Peek(gvr schema.GroupVersionResource, namespace string) Inspection {
	t, _ := c.targetOf(gvr, namespace) // none runs outside the limits
	return Inspection{c.readyHandler(t)}
}
