package e2e

import (
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/simnode"
	"github.com/metarelay/metarelay/test/internal/site"
)

func namespaced(s *site.Site, resource string) protocol.Scope {
	return protocol.Scope{Version: "v1", Resource: resource, Namespace: s.Namespace}
}

// subscribe opens a view with a caller's token, and waits until it is live.
func subscribe(s *site.Site, node *simnode.Node, token string, scope protocol.Scope) *simnode.View {
	s.T.Helper()
	verdict, err := node.Review(s.T.Context(), &protocol.Review{Token: token, Verb: "list", Scope: scope})
	s.Must(err)
	view := &simnode.View{Scope: scope, Grant: verdict.Grant}
	s.Must(node.Subscribe(s.T.Context(), view))
	return view
}
