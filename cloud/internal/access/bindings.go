package access

import (
	"context"
	"fmt"
	"path"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// deletionLeeway is how long past its deletion time the apiserver still takes an object's tokens.
const deletionLeeway = time.Minute

// The cloud remembers so many places that it may not read, and asks again after a pause.
const maxBlind, blindPause = 1 << 14, time.Minute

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
		if b.Object = object; object.Resource != "nodes" {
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

// blindAt says whether the cloud was refused its last look at a place, and when.
func (r *Reviewer) blindAt(p place) (time.Time, bool) {
	found, _ := r.blind.Get(p)
	at, blind := found.(time.Time)
	return at, blind
}

func (b binding) key() string { return record.Key(b.namespace, b.Name) }

// judge returns CallerGone unless the object is still the one that the token was bound to.
func (b binding) judge(object *record.Record) error {
	if object == nil || b.UID != "" && object.UID != b.UID {
		return protocol.CallerGone.Because(fmt.Sprintf("%s %q is gone", b.Resource, b.key()))
	}
	if deleted := gjson.GetBytes(object.JSON, "metadata.deletionTimestamp"); deleted.Exists() && time.Since(deleted.Time()) > deletionLeeway {
		return protocol.CallerGone.Because(fmt.Sprintf("%s %q is being deleted", b.Resource, b.key()))
	}
	if b.node != "" && object.Node != "" && object.Node != b.node {
		return protocol.CallerGone.Because(fmt.Sprintf("pod %q is on another node", b.key()))
	}
	return nil
}

// bind makes a holder end with the objects that its grant is bound to, if they are there.
func (r *Reviewer) bind(h *holder) error {
	s := h.stream
	r.mu.Lock()
	// An object counts as fine while it has holders, so none may join those of one that was found gone meanwhile.
	for checkedAt := -1; checkedAt != r.endings; {
		checkedAt = r.endings
		r.mu.Unlock()
		if err := r.checkBindings(s.Context(), s.Node, h.claims.Caller); err != nil {
			return err
		}
		r.mu.Lock()
	}
	defer r.mu.Unlock()
	for _, b := range bindingsOf(s.Node, h.claims.Caller) {
		if r.bindings[b] == nil {
			r.bindings[b] = map[*holder]struct{}{}
		}
		r.bindings[b][h] = struct{}{}
		context.AfterFunc(s.Context(), func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			if delete(r.bindings[b], h); len(r.bindings[b]) == 0 {
				delete(r.bindings, b)
			}
		})
	}
	return nil
}

// endBinding ends the holders of an object that is gone.
func (r *Reviewer) endBinding(b binding, why error) {
	r.mu.Lock()
	gone := holdersIn(r.bindings[b])
	delete(r.bindings, b)
	r.endings++
	r.mu.Unlock()
	for _, h := range gone {
		h.end(why)
	}
}

func (r *Reviewer) checkBindings(ctx context.Context, node string, c caller) error {
	for _, b := range bindingsOf(node, c) {
		if err := r.checkBinding(ctx, b); err != nil {
			return err
		}
	}
	return nil
}

// checkBinding asks for few objects at a time. When a fleet reconnects, those who
// have had to wait find that another has asked already, or start an informer.
func (r *Reviewer) checkBinding(ctx context.Context, b binding) error {
	if r.knownFine(b, r.center.Peek) {
		return nil
	}
	if !r.confirming.TryAcquire(1) {
		if err := r.confirming.Acquire(ctx, 1); err != nil {
			return err
		}
		if r.knownFine(b, r.center.Inspect) {
			r.confirming.Release(1)
			return nil
		}
	}
	defer r.confirming.Release(1)
	return r.confirm(ctx, b)
}

func (r *Reviewer) knownFine(b binding, look func(schema.GroupVersionResource, string, dynamiccontroller.Look)) bool {
	r.mu.Lock()
	fine := r.bindings[b] != nil
	r.mu.Unlock()
	if !fine {
		look(b.place().gvr(), b.namespace, func(objects map[string]*record.Record, _ uint64) { fine = b.judge(objects[b.key()]) == nil })
	}
	return fine
}

// confirm asks the apiserver itself, as an informer may not have a new object yet.
func (r *Reviewer) confirm(ctx context.Context, b binding) error {
	if refusedAt, _ := r.blindAt(b.place()); time.Since(refusedAt) < blindPause {
		return nil
	}
	at := path.Join("/api/v1", b.Resource, b.Name)
	if b.namespace != "" {
		at = path.Join("/api/v1/namespaces", b.namespace, b.Resource, b.Name)
	}
	notReady := r.cluster.Ready(ctx)
	body, err := r.cluster.Get(ctx, at, nil, protocol.MaxObject)
	switch {
	case err == nil:
		r.blind.Remove(b.place())
		object, err := record.Parse(body)
		if err != nil {
			return err
		}
		return b.judge(object)
	case notReady != nil:
		return notReady
	case apierrors.IsNotFound(err):
		return b.judge(nil)
	case apierrors.IsForbidden(err):
		r.blind.Add(b.place(), time.Now())
		klog.V(1).InfoS("A grant lasts until it expires, as the cloud may not read what its token is bound to", "resource", b.Resource, "key", b.key())
		return nil
	}
	return err
}
