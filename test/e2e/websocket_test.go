package e2e

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

func tokenProtocol(token string) string {
	return "base64url.bearer.authorization.k8s.io." + base64.RawURLEncoding.EncodeToString([]byte(token))
}

func watchSocket(s *site.Site, c api.Client, uri string, subprotocols ...string) *api.Socket {
	s.T.Helper()
	socket, err := c.Dial(s.T.Context(), api.Query(uri, "watch=true"), subprotocols...)
	s.Must(err)
	go socket.Record()
	return socket
}

func awaitMessages(s *site.Site, socket *api.Socket, count int) []api.Message {
	s.T.Helper()
	s.Until(fmt.Sprint(count, " messages"), func() bool { return socket.End() != nil || len(socket.Messages()) >= count })
	messages := socket.Messages()
	s.Must(site.Expect(len(messages) == count, "got %.300v and %v, not %d messages", messages, socket.End(), count))
	return messages
}

func expectSameMessages(s *site.Site, got, want *api.Socket, count int) {
	s.T.Helper()
	if got, want := awaitMessages(s, got, count), awaitMessages(s, want, count); !slices.Equal(got, want) {
		s.T.Errorf("got  %.600q\nwant %.600q", got, want)
	}
}

func expectNormalClosure(s *site.Site, socket *api.Socket) {
	s.T.Helper()
	s.Until("the socket to end", func() bool { return socket.End() != nil })
	s.Must(site.Expect(websocket.CloseStatus(socket.End()) == websocket.StatusNormalClosure, "the socket ended with %v", socket.End()))
}

func TestWebSocketWatchesEqualTheApiserversOnlineAndOffline(t *testing.T) {
	s, _, edge := newRelay(t)
	ctx, maps := t.Context(), s.Path("configmaps")
	s.ConfigMap("a")
	type pair struct{ got, want *api.Socket }
	var pairs []pair
	for _, accept := range []string{"*/*", asProtobuf, "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"} {
		p := pair{watchSocket(s, edge.API.With("Accept", accept), maps), watchSocket(s, s.Cluster.With("Accept", accept), maps)}
		expectSameMessages(s, p.got, p.want, 1)
		// The apiserver answers a ping, and ignores a message.
		s.Must(p.got.Write(ctx, websocket.MessageText, []byte(strings.Repeat("x", 100_000))))
		s.Must(p.got.Ping(ctx))
		pairs = append(pairs, p)
	}
	s.SetValue("a", site.Noise("larger than any buffer", 700_000))
	s.ConfigMap("b")
	s.Delete(maps + "/a")
	for _, p := range pairs {
		expectSameMessages(s, p.got, p.want, 4)
	}
	s.AwaitMetric(edge.Admin, 3, "metarelay_edge_answers_total", "node")

	s.Cut(edge)
	offline := pair{watchSocket(s, edge.API, maps), watchSocket(s, s.Cluster, maps)}
	expectSameMessages(s, offline.got, offline.want, 1)
	if !strings.Contains(offline.got.Header.Get("Warning"), "offline") {
		t.Errorf("the handshake has no warning: %v", offline.got.Header)
	}
	expired := watchSocket(s, edge.API, maps+"?resourceVersion=1")
	expectNormalClosure(s, expired)
	if event := api.ParseEvent([]byte(awaitMessages(s, expired, 1)[0].Data)); event.Get("code").Int() != http.StatusGone {
		t.Errorf("a watch from too far back got %s", event.Object)
	}
	s.SetValue("b", "second")
	s.Mend(edge)
	expectSameMessages(s, offline.got, offline.want, 2)
	for _, p := range pairs {
		expectSameMessages(s, p.got, p.want, 5)
	}
}

func TestWebSocketHandshakesAreAnsweredAsByTheApiserver(t *testing.T) {
	s, _, edge := newRelay(t, "--v=10")
	reader, _ := s.Reader("reader", "configmaps")
	watch, token := s.Path("configmaps?watch=true"), tokenProtocol(reader.Token)
	const protocols, key, none = "Sec-Websocket-Protocol", "Sec-Websocket-Key", ""
	cases := []struct {
		uri    string
		header map[string]string
		code   int
		// forwarded says that only the apiserver can answer.
		forwarded bool
	}{
		{uri: watch, code: 101},
		{uri: "/api/v1/watch/namespaces/" + s.Namespace + "/configmaps", code: 101},
		{uri: watch, header: map[string]string{"Upgrade": "WebSocket", "Connection": "keep-alive, Upgrade", "Origin": "https://example.com"}, code: 101},
		{uri: watch, header: map[string]string{"Sec-Websocket-Extensions": "permessage-deflate", protocols: "chat"}, code: 101},
		{uri: watch, header: map[string]string{"Authorization": none, protocols: token + ", undefined"}, code: 101},
		{uri: watch, header: map[string]string{"Authorization": none, protocols: token}, code: 401},
		{uri: watch, header: map[string]string{"Authorization": none, protocols: token + ", a, " + token}, code: 401},
		{uri: watch, header: map[string]string{"Authorization": none, protocols: token + "!, a"}, code: 401},
		{uri: watch, header: map[string]string{"Authorization": none, protocols: tokenProtocol("wrong") + ", a"}, code: 401},
		{uri: watch, header: map[string]string{protocols: "a, b"}, code: 400},
		{uri: watch, header: map[string]string{"Origin": none}, code: 403},
		{uri: watch, header: map[string]string{"Origin": "null"}, code: 403},
		{uri: watch, header: map[string]string{key: none}, code: 400},
		{uri: watch, header: map[string]string{"Sec-Websocket-Version": "8"}, code: 400},
		{uri: watch + "&labelSelector=((", code: 400},
		{uri: s.Path("configmaps/absent"), code: 404},
		{uri: watch, header: map[string]string{"Accept": "text/html"}, code: 406},
		{uri: watch + "&timeoutSeconds=1", header: map[string]string{"Upgrade": "h2c"}, code: 200},
		{uri: s.Path("secrets?watch=true"), code: 403, forwarded: true},
		{uri: watch, header: map[string]string{"Authorization": none}, code: 403, forwarded: true},
		{uri: watch, header: map[string]string{key: "c2hvcnQ="}, code: 101, forwarded: true},
		{uri: watch + "&export=false", header: map[string]string{"Authorization": none, protocols: "chat," + token}, code: 101, forwarded: true},
	}
	shake := func(c api.Client, uri string, changed map[string]string) api.Answer {
		c = c.As("").With("Authorization", "Bearer "+reader.Token).With("Connection", "Upgrade").With("Upgrade", "websocket").
			With("Origin", "https://localhost").With(key, "dGhlIHNhbXBsZSBub25jZQ==").With("Sec-Websocket-Version", "13")
		for name, value := range changed {
			c.Header.Set(name, value)
			if value == none {
				c.Header.Del(name)
			}
		}
		conn, err := c.Begin(t.Context(), http.MethodGet, uri)
		s.Must(err)
		defer conn.Close()
		return conn.Answer(http.MethodGet)
	}
	wanted := make([]api.Answer, len(cases))
	for i, c := range cases {
		wanted[i] = shake(s.Cluster, c.uri, c.header)
	}
	for _, offline := range []bool{false, true} {
		if offline {
			s.Cut(edge)
		}
		for i, c := range cases {
			if offline && c.forwarded {
				continue
			}
			got, want := shake(edge.API, c.uri, c.header), wanted[i]
			// The node's own Status may be in other words.
			same := got.Code == want.Code && (want.Get("kind").Str == "Status" || string(got.Body) == string(want.Body))
			for _, name := range []string{"Content-Type", "Upgrade", protocols, "Sec-Websocket-Accept", "Sec-Websocket-Extensions", "Sec-Websocket-Version"} {
				same = same && slices.Equal(got.Header[name], want.Header[name])
			}
			if !same || want.Code != c.code {
				t.Errorf("offline=%v, case %d:\ngot  %s %v\nwant %s %v", offline, i, got, got.Header, want, want.Header)
			}
		}
	}
	if log := edge.Output(); strings.Contains(log, reader.Token) || strings.Contains(log, token) {
		t.Error("the log has the token")
	}
}

func TestWebSocketWatchEndsWithItsTimeItsClientItsRightAndTheNode(t *testing.T) {
	s, _, edge := newRelay(t)
	maps := s.Path("configmaps")
	reader, binding := s.Reader("reader", "configmaps")
	expectNormalClosure(s, watchSocket(s, edge.API, maps+"?timeoutSeconds=1"))

	polite, rude := watchSocket(s, edge.API, maps), watchSocket(s, edge.API, maps)
	s.AwaitMetric(edge.Admin, 2, "metarelay_edge_watchers")
	s.Must(polite.Close(websocket.StatusNormalClosure, ""))
	s.Must(rude.CloseNow())
	s.AwaitMetric(edge.Admin, 0, "metarelay_edge_watchers")

	loser := watchSocket(s, edge.API.As(""), maps, tokenProtocol(reader.Token), "chat")
	s.Delete(binding)
	expectNormalClosure(s, loser)

	s.Allow("system:node:"+edge.Name, false, site.Rule("", "configmaps", site.ReadAll))
	s.AwaitCode(edge.Plain, maps, http.StatusOK)
	_, page := edge.Plain.With("Origin", "http://localhost:8080").Upgrade(t.Context(), http.MethodGet, maps+"?watch=true", "websocket")
	s.ExpectStatus(page, http.StatusForbidden, "web pages")
	last := watchSocket(s, edge.Plain, maps)
	s.Must(edge.Stop())
	expectNormalClosure(s, last)
}

func TestWebSocketWatchesThatNeedTheApiserverWork(t *testing.T) {
	s, _, edge := newRelay(t, "--disk-budget=1Mi")
	maps := s.Path("configmaps")
	s.Allow("system:anonymous", false, site.Rule("", "configmaps", site.ReadAll))
	s.AwaitCode(s.Cluster.As(""), maps, http.StatusOK)
	first := s.ConfigMap("a").Version()
	s.ConfigMap("b")
	compare := func(as func(api.Client) api.Client, uri string, count int) *api.Socket {
		t.Helper()
		got := watchSocket(s, as(edge.API), uri)
		expectSameMessages(s, got, watchSocket(s, as(s.Cluster), uri), count)
		return got
	}
	admin := func(c api.Client) api.Client { return c.With("Accept-Encoding", "gzip") }

	t.Log("the node's own requests, for events from before its view and for tables")
	s.Get(edge.API, maps)
	compare(admin, fmt.Sprint(maps, "?resourceVersion=", first), 1)
	table := watchSocket(s, edge.API.With("Accept", "application/json;as=Table;g=meta.k8s.io;v=v1"), maps)
	if row := api.ParseEvent([]byte(awaitMessages(s, table, 2)[0].Data)); row.Get("columnDefinitions.1.name").Str != "Data" {
		t.Errorf("the table is not the apiserver's: %s", row.Object)
	}

	t.Log("watches that are forwarded whole")
	before := s.Forwarded(edge)
	named := maps + "?fieldSelector=metadata.name%3Da"
	forwarded := []*api.Socket{
		compare(func(c api.Client) api.Client { return c.As("") }, named, 1),
		compare(func(c api.Client) api.Client {
			return c.With("Impersonate-User", "system:anonymous").With("Accept", asProtobuf)
		}, named, 1),
		compare(admin, named+"&export=false", 1),
	}
	s.SetValue("a", "second")
	for _, socket := range forwarded {
		awaitMessages(s, socket, 2)
		s.Must(socket.Ping(t.Context()))
	}
	overBudget := watchSocket(s, edge.API, s.Bulk("secrets", "large", 3, 400_000).URI)
	awaitMessages(s, overBudget, 3)
	s.AwaitMetric(edge.Admin, before+4, "metarelay_edge_answers_total", "apiserver")
	s.Cut(edge)
	s.Until("a forwarded watch to end with the link", func() bool { return overBudget.End() != nil })
}
