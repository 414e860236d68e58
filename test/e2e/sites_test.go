package e2e

import (
	"bytes"
	"maps"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/shops"
	"github.com/metarelay/metarelay/test/internal/simnode"
	"github.com/metarelay/metarelay/test/internal/site"
)

// openShops puts the nodes a1 and a2 into one shop and b1 into another. The node "lone" has no Node.
func openShops(s *site.Site) shops.Shops {
	all := shops.Shops{Site: s}
	all.Node("a1", "a")
	all.Node("a2", "a")
	all.Node("b1", "b")
	all.Service("till")
	all.SetEndpoints("till", "1@a1", "2@a2", "3@b1", "4@lone", "5")
	return all
}

// ownCloud leaves other tests' objects alone, which a cloud for all namespaces would stamp.
func ownCloud(s *site.Site) *relay.Cloud { return s.Cloud("--namespaces=" + s.Namespace) }

func TestInformersFollowTheirSite(t *testing.T) {
	plain := newSite(t)
	cloud := ownCloud(plain)
	edge := plain.Edge(cloud, "a1")
	s := openShops(plain)
	s.SetEndpoints("orphan", "6@a1", "7@b1")
	informed := s.Inform(edge.API)
	informed.Await("till", "1 2")
	informed.Await("orphan", "6 7")

	for _, step := range []struct {
		change func()
		want   string
	}{
		{func() { s.Move("b1", "a") }, "1 2 3"},
		{func() { s.Move("a1", "c") }, "1"},
		{func() { s.Annotate("till", "null") }, "1 2 3 4 5"},
		{func() { s.Annotate("till", `"no label"`) }, "1"},
		{func() { s.Move("a1", "a"); s.Annotate("till", `"`+shops.Label+`"`) }, "1 2 3"},
		{func() { s.Delete(s.NodePath("a2")) }, "1 3"},
		{func() { s.SetEndpoints("till", "2@a2", "8@b1") }, "8"},
		{func() { s.Cut(edge); s.Node("a2", "a"); s.Mend(edge) }, "2 8"},
		{func() { edge.Kill(); s.Move("b1", "b"); s.Start(edge.Process) }, "2"},
	} {
		step.change()
		informed.Await("till", step.want)
	}
	s.Service("orphan")
	informed.Await("orphan", "6")
	// The apiserver deletes the Endpoints with their Service, and leaves the slices to the garbage collector.
	s.Delete(s.Path("services/till"))
	s.Until("the slice to show only the node's own endpoints", func() bool { return shops.Addresses(s.Get(edge.API, s.Slices()+"/till").Body) == "" })
	s.AwaitMetric(edge.Admin, 0, "metarelay_edge_restores_total")
	s.Must(cloud.Stop())
}

// tap is all that one stream of a node has brought, unpacked.
type tap struct {
	mu   sync.Mutex
	text []byte
}

func openTap(node *simnode.Node, opening protocol.Frame) *tap {
	t := &tap{}
	node.Open(protocol.Encode(opening), func(_ uint64, encoded protocol.Encoded) {
		t.mu.Lock()
		defer t.mu.Unlock()
		frame, _ := protocol.Decode(encoded, protocol.MaxDownstream)
		switch f := frame.(type) {
		case *protocol.Body:
			t.text = append(t.text, f.Data...)
		case *protocol.Put:
			t.text = append(t.text, f.Object...)
		case *protocol.Chunk:
			for _, object := range f.Objects {
				t.text = append(t.text, object...)
			}
		}
	})
	return t
}

func (t *tap) await(s shops.Shops, what, want string) {
	s.T.Helper()
	s.Eventually(what, func() error {
		t.mu.Lock()
		defer t.mu.Unlock()
		return site.Expect(shops.Addresses(t.text) == want, "%q have crossed, not %q: %q", shops.Addresses(t.text), want, t.text)
	})
}

func forwarded(s shops.Shops, method, uri, accept string) *protocol.Request {
	return &protocol.Request{Method: method, URI: uri, Token: s.Cluster.Token, Header: http.Header{"Accept": {accept}, "Accept-Encoding": {"gzip"}}}
}

func TestOtherSitesEndpointsNeverCrossTheLink(t *testing.T) {
	plain := newSite(t)
	node := plain.SimulatedNode(ownCloud(plain), "a1")
	s := openShops(plain)
	// The apiserver compresses only a large answer.
	s.Patch(s.Slices()+"/till", `{"metadata":{"annotations":{"filler":%q}}}`, strings.Repeat("x", 140<<10))
	ask := func(method, uri, accept string) api.Answer {
		answer, err := node.Request(t.Context(), forwarded(s, method, uri, accept))
		s.Must(err)
		return answer
	}
	for _, collection := range []string{s.Slices(), s.Path("endpoints")} {
		for _, accept := range []string{"application/json", asProtobuf, "application/yaml", asTable, "application/cbor,application/json"} {
			for _, uri := range []string{collection, collection + "/till", collection + "?pretty=true&includeObject=None", collection + "?limit=1&includeObject=Object"} {
				if answer := ask(http.MethodGet, uri, accept); shops.Addresses(answer.Body) != "1 2" {
					t.Errorf("%s as %s has %q: %s", uri, accept, shops.Addresses(answer.Body), answer)
				}
			}
		}
		for _, accept := range []string{"application/json;v=v1", asProtobuf + ";v=v1", asProtobuf + ";v=v1beta1"} {
			if answer := ask(http.MethodGet, collection, accept+";as=PartialObjectMetadataList;g=meta.k8s.io"); !answer.OK() || shops.Addresses(answer.Body) != "" {
				t.Errorf("the metadata of %s as %s: %s", collection, accept, answer)
			}
		}
		if answer := ask(http.MethodDelete, collection+"?dryRun=All", "application/json"); shops.Addresses(answer.Body) != "1 2" {
			t.Errorf("a deletion of %s answers %s", collection, answer)
		}
	}

	s.Patch(s.Slices()+"/till", `{"metadata":{"annotations":{"filler":null}}}`)
	taps := map[string]*tap{}
	for _, collection := range []string{s.Slices(), s.Path("endpoints")} {
		for _, accept := range []string{"application/json", asProtobuf, asTable} {
			taps[collection+" as "+accept] = openTap(node, forwarded(s, http.MethodGet, collection+"?watch=true", accept))
		}
	}
	for _, scope := range []protocol.Scope{{Group: "discovery.k8s.io", Resource: "endpointslices"}, {Resource: "endpoints"}} {
		scope.Version, scope.Namespace = "v1", s.Namespace
		verdict, err := node.Review(t.Context(), &protocol.Review{Token: s.Cluster.Token, Scope: scope, Verb: "list"})
		s.Must(err)
		taps["a view of "+scope.Resource] = openTap(node, &protocol.Subscribe{Scope: scope, Grant: verdict.Grant})
	}
	for what, tap := range taps {
		tap.await(s, what, "1 2")
	}
	s.Service("new")
	s.SetEndpoints("new", "6@a2", "7@b1")
	s.SetEndpoints("till", "1@a1", "2@a2", "9@b1")
	s.Delete(s.Path("services/till"))
	s.Delete(s.Slices() + "/till")
	s.Service("last")
	s.SetEndpoints("last", "8@a1")
	for what, tap := range taps {
		tap.await(s, what, "1 2 6 8")
	}
}

func TestForwardedWatchFollowsItsSiteWithoutAnyView(t *testing.T) {
	plain := newSite(t)
	node := plain.SimulatedNode(ownCloud(plain), "a1")
	s := openShops(plain)
	tap := openTap(node, forwarded(s, http.MethodGet, s.Slices()+"?watch=true", asProtobuf))
	tap.await(s, "the first state", "1 2")
	s.Move("b1", "a")
	tap.await(s, "the new member of the site", "1 2 3")
}

func TestForwardedWebSocketWatchEndsWhenAServiceIsConfined(t *testing.T) {
	s := shops.Shops{Site: newSite(t)}
	node := s.SimulatedNode(ownCloud(s.Site), "a1")
	request := forwarded(s, http.MethodGet, s.Slices()+"?watch=true", "application/json")
	request.Upgrade = "websocket"
	maps.Copy(request.Header, http.Header{"Sec-Websocket-Version": {"13"}, "Sec-Websocket-Key": {"AAAAAAAAAAAAAAAAAAAAAA=="}, "Origin": {"http://localhost"}})
	var status atomic.Int64
	var ended atomic.Bool
	node.Open(protocol.Encode(request), func(_ uint64, encoded protocol.Encoded) {
		switch frame, _ := protocol.Decode(encoded, protocol.MaxDownstream); f := frame.(type) {
		case *protocol.Response:
			status.Store(int64(f.Status))
		case *protocol.Refusal:
			ended.Store(strings.Contains(f.Message, "confined to sites"))
		}
	})
	s.Until("the switch of protocols", func() bool { return status.Load() == http.StatusSwitchingProtocols })
	s.Service("till")
	s.Until("the watch to end", ended.Load)
	answer, err := node.Request(t.Context(), request)
	s.Must(err)
	s.ExpectStatus(answer, http.StatusBadRequest, "watch over HTTP")
}

func TestForwardedEndpointsReadAsTheApiserverWritesThem(t *testing.T) {
	plain := newSite(t)
	node := plain.SimulatedNode(ownCloud(plain), "a1")
	s := openShops(plain)
	own := []string{"1@a1", "2@a2", "6@a1", "7@a2"}
	s.SetEndpoints("till", append(own, "3@b1")...)
	s.SetEndpoints("free", own...)
	ask := func(uri, accept string) api.Answer {
		answer, err := node.Request(t.Context(), forwarded(s, http.MethodGet, uri, accept))
		s.Must(err)
		return answer
	}
	for collection, cell := range map[string]string{s.Slices(): "rows.0.cells.3", s.Path("endpoints"): "rows.0.cells.1"} {
		for accept, path := range map[string]string{"application/json": "[endpoints,subsets]", asTable: cell} {
			if got, want := ask(collection+"/till", accept).Get(path).Raw, s.Get(s.Cluster.With("Accept", accept), collection+"/free").Get(path).Raw; got != want {
				t.Errorf("%s as %s has %s, want %s", collection, accept, got, want)
			}
		}
		// The column Age of a table changes by itself.
		for _, query := range []string{"", "?includeObject=None", "?includeObject=Object"} {
			if got, want := ask(collection+"/free"+query, asTable).Get("rows.0.object"), s.Get(s.Cluster.With("Accept", asTable), collection+"/free"+query).Get("rows.0.object"); got.Raw != want.Raw {
				t.Errorf("a row of %s%s has %s, want %s", collection, query, got.Raw, want.Raw)
			}
		}
		for _, accept := range []string{"application/json", asProtobuf, "application/yaml"} {
			if got, want := ask(collection+"/free", accept), s.Get(s.Cluster.With("Accept", accept), collection+"/free"); !bytes.Equal(got.Body, want.Body) {
				t.Errorf("%s as %s is %s, want %s", collection, accept, got, want)
			}
		}
		for _, accept := range []string{"application/json", asProtobuf, asTable} {
			const streamedList = "?watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true&timeoutSeconds=1"
			if got := ask(collection+streamedList, accept); !bytes.Contains(got.Body, []byte("BOOKMARK")) || shops.Addresses(got.Body) == "" || strings.Contains(shops.Addresses(got.Body), "3") {
				t.Errorf("a streamed list of %s as %s is %s", collection, accept, got)
			}
		}
	}
}

func TestConfinedEndpointsAreNotWrittenThroughANode(t *testing.T) {
	plain := newSite(t)
	edge := plain.Edge(ownCloud(plain), "a1")
	s := openShops(plain)
	s.SetEndpoints("free", "6@a1", "7@b1")
	for _, collection := range []string{s.Slices(), s.Path("endpoints")} {
		read := s.Get(edge.API, collection+"/till")
		s.ExpectStatus(edge.API.Do(t.Context(), http.MethodPut, collection+"/till", string(read.Body)), http.StatusForbidden, "other sites")
		s.ExpectStatus(edge.API.Do(t.Context(), http.MethodPatch, collection+"/till", `{"endpoints":[],"subsets":[]}`), http.StatusForbidden, "other sites")
		if got := shops.Addresses([]byte(s.Get(s.Cluster, collection+"/till").Get("[endpoints,subsets]").Raw)); got != "1 2 3 4 5" {
			t.Errorf("%s is left with %q", collection, got)
		}
		s.Do(edge.API, http.MethodPut, collection+"/free", string(s.Get(edge.API, collection+"/free").Body))
	}
}
