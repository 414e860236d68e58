package header

import (
	"net/http"
	"reflect"
	"strings"
	"testing"
)

// secret is "secret" as a subprotocol.
const secret = tokenProtocol + "c2VjcmV0"

func TestOnlyWhatAProxyMustStripStaysBehind(t *testing.T) {
	sent := http.Header{
		"connection": {"x-hop , close"}, "X-Hop": {"1"}, "Upgrade": {"websocket"}, "Proxy-Authorization": {"Basic a"}, "Te": {"gzip, trailers"},
		"Content-Length": {"1"}, "host": {"elsewhere"}, "x-remote-user": {"root"}, "X-Remote-Extra-Scopes": {"all"},
		"Authorization": {" bEARER secret more", "Basic a"}, Protocols: {"a, " + secret, "b"}, "cookie": {"a", "b"},
	}
	before := sent.Clone()
	want := http.Header{"Te": {"trailers"}, "Authorization": {"Basic a"}, Protocols: {"a,b"}, "Cookie": {"a", "b"}}
	if got := ForApiserver(sent); !reflect.DeepEqual(got, want) || !reflect.DeepEqual(sent, before) {
		t.Errorf("got %v, and the request has %v", got, sent)
	}
}

func TestTokenIsFoundWhereTheApiserverLooks(t *testing.T) {
	for _, c := range []struct {
		authorization, upgrade, protocols, want string
		refused                                 bool
	}{
		{authorization: "bearer token", want: "token"},
		{authorization: "Bearer  token"},
		{authorization: "Bearer token", upgrade: "websocket", protocols: secret, want: "token"},
		{authorization: "Basic a", upgrade: "WebSocket", protocols: "a, " + secret, want: "secret"},
		{upgrade: "SPDY/3.1", protocols: "a, " + secret},
		{upgrade: "websocket", protocols: tokenProtocol},
		{upgrade: "websocket", protocols: secret, refused: true},
		{upgrade: "websocket", protocols: secret + ",a," + secret, refused: true},
		{upgrade: "websocket", protocols: secret + "==,a", refused: true},
		{upgrade: "websocket", protocols: secret + "_w,a", refused: true},
	} {
		got, err := Token(http.Header{"Authorization": {c.authorization}, "Connection": {"Upgrade"}, "Upgrade": {c.upgrade}, Protocols: {c.protocols}})
		if got != c.want || (err != nil) != c.refused || err != nil && strings.Contains(err.Error(), "c2Vj") {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
}
