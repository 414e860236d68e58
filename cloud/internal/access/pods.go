package access

import (
	"context"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/internal/podrefs"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// lookAtPodsEvery is how often the rights that follow pods are compared with those.
	lookAtPodsEvery = 5 * time.Second
	// blindGrace is how long such a right goes unpolled while the cloud cannot see the pods, as during a relist.
	blindGrace = 20 * time.Second
)

var (
	pods        = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
	volumes     = schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumes"}
	attachments = schema.GroupVersionResource{Group: "storage.k8s.io", Version: "v1", Resource: "volumeattachments"}
	namedByPods = []schema.GroupResource{podrefs.Secrets, podrefs.ConfigMaps, podrefs.VolumeClaims, podrefs.ResourceClaims, podrefs.Accounts}
)

// mayFollowPods says whether a scope is one object that the Node authorizer gives to a node for the sake of a pod.
func mayFollowPods(scope *selector.Selector) bool {
	gvr := scope.GVR()
	return !nameless(scope) && unfiltered(scope) && (gvr == pods || gvr == volumes || gvr == attachments || slices.Contains(namedByPods, gvr.GroupResource()))
}

// need is what the cloud sees of whether a node's pods need an object.
type need int

const (
	unseen need = iota
	unneeded
	needed
)

// inspect looks at a resource in a namespace.
type inspect func(gvr schema.GroupVersionResource, namespace string) dynamiccontroller.Inspection

// needOf is for a scope that mayFollowPods.
func needOf(node string, scope *selector.Selector, look inspect) need {
	gvr, namespace, name := scope.GVR(), scope.Scope().Namespace, scope.Exact(selector.NameField)
	if slices.Contains(namedByPods, gvr.GroupResource()) {
		return needByName(node, namespace, podrefs.Reference{Resource: gvr.GroupResource(), Name: name}, look)
	}
	objects := look(gvr, namespace)
	switch object := objects.Find(record.Key(namespace, name)); {
	case !objects.Shows():
		return unseen
	case object == nil:
		return unneeded
	case gvr == volumes:
		namespace, name, _ = strings.Cut(object.Claim, "/")
		return needByName(node, namespace, podrefs.Reference{Resource: podrefs.VolumeClaims, Name: name}, look)
	case object.Node == node:
		return needed
	}
	return unneeded
}

func needByName(node, namespace string, object podrefs.Reference, look inspect) need {
	switch all := look(pods, namespace); {
	case !all.Shows():
		return unseen
	case all.NamedOn(node, namespace, object):
		return needed
	}
	return unneeded
}

// podWatch spares the rights that a node has for its pods their poll, for as long as it sees those pods.
type podWatch struct {
	rights  *rights
	cluster *cluster.Cluster
	center  *dynamiccontroller.HandlerCenter
}

func (w *podWatch) sweep(context.Context) {
	type place struct {
		gvr       schema.GroupVersionResource
		namespace string
	}
	seen := map[place]dynamiccontroller.Inspection{}
	look := func(gvr schema.GroupVersionResource, namespace string) dynamiccontroller.Inspection {
		objects, known := seen[place{gvr, namespace}]
		if !known {
			objects = w.center.Inspect(gvr, namespace)
			seen[place{gvr, namespace}] = objects
		}
		return objects
	}
	for _, held := range w.rights.ofNodes() {
		now := needOf(held.node, held.scope, look)
		// No poll would have an answer either.
		if now == unseen && w.cluster.Down() {
			w.rights.extendGrace(held)
		} else {
			w.rights.noteNeed(held, now)
		}
	}
}

// ofNodes returns the rights that may follow pods.
func (all *rights) ofNodes() (found []*right) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, held := range all.held {
		if held.node != "" {
			found = append(found, held)
		}
	}
	return found
}

func (all *rights) extendGrace(held *right) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if held.followsPods() {
		held.neededAt = time.Now()
	}
}

func (all *rights) noteNeed(held *right, now need) {
	all.mu.Lock()
	defer all.mu.Unlock()
	followed := held.followsPods()
	switch {
	case now == needed:
		held.neededAt = time.Now()
	case now == unneeded || time.Since(held.neededAt) > blindGrace:
		held.neededAt = time.Time{}
	}
	switch follows := held.followsPods(); {
	case follows && !followed:
		held.dueAt = time.Now().Add(someTimeIn(forPodsEvery))
	case followed && !follows:
		// It has not been waiting for an answer until now.
		held.dueAt, held.answeredAt = time.Now(), time.Now()
	}
	all.expect(held)
}
