package edge

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/authz"
	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/contact"
	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/discovery"
	"github.com/metarelay/metarelay/edge/internal/gate"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// access is the parts that decide who may read what. They and the views need each other.
type access struct {
	contact *contact.Tracker
	authn   *authn.Authenticator
	authz   *authz.Authorizer
	gate    *gate.Gate
	// essential is nil without a kubelet.
	essential catalog.Essential
	// views is set before anything runs.
	views *catalog.Catalog
}

func (n *node) loadAccess(up *uplink.Uplink, documents *discovery.Cache, lastOnline time.Time, k *kubelet) (*access, error) {
	key, err := n.dir.Key(datadir.CallersKey)
	if err != nil {
		return nil, err
	}
	var scopes []protocol.Scope
	for _, v := range n.store.Views.All() {
		scopes = append(scopes, v.Record().Scope)
	}
	document := func(path string) []byte { return documents.Get(path, runtime.ContentTypeJSON) }
	a := &access{contact: contact.New(n.store, up, n.OfflineTokenGrace, lastOnline)}
	rights := authz.Options{
		Store: n.store, Uplink: up, Contact: a.contact, StoredViews: scopes,
		Gone: func(identity string) { a.authn.Gone(identity) },
	}
	callers := authn.Options{
		NodeName: n.NodeName, Key: key, Store: n.store, Uplink: up, Contact: a.contact,
		SigningKeys: func() []byte { return document(protocol.KeysPath) }, PodGone: a.podGone,
	}
	if k != nil {
		e := essential{n.NodeName, a}
		a.essential, rights.Essential, callers.NodeTokens = e, e.identities, k.Tokens
		rights.Ended = k.prefetcher.RightEnded
	}
	a.authz = authz.New(rights)
	callers.HoldsRight, callers.Orphaned = a.authz.HoldsRight, a.authz.Orphaned
	a.authn = authn.New(callers)
	a.gate = gate.New(a.authn, a.authz, authz.NewIssuerRights(n.store, document), up, a.contact)
	return a, nil
}

func (a *access) run(ctx context.Context) error {
	return serve.All(ctx, a.contact.Run, a.authn.Run, a.authz.Run, a.gate.Run)
}

func (a *access) podGone(token *satoken.Claims) bool {
	pod := token.Pod()
	terms := fields.Set{selector.NameField: pod.Name}
	if token.Node != "" {
		terms[selector.NodeField] = token.Node
	}
	scope, err := selector.Parse(protocol.Scope{Version: "v1", Resource: "pods", Namespace: token.Namespace, Fields: terms.AsSelector().String()})
	if err != nil {
		return true
	}
	// A token's time of issue is rounded down.
	now, issued := a.contact.Now(), time.Unix(token.IssuedAt+1, 0)
	return a.views.Gone(catalog.Sighting{Scope: scope, UID: pod.UID, At: time.Now().Add(issued.Sub(now)), Now: now})
}
