package forward

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"reflect"
	"testing"

	"github.com/klauspost/compress/gzip"
	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func TestNoRequestBorrowsTheCloudsCredential(t *testing.T) {
	arrived := make(chan http.Header, 1)
	apiserver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { arrived <- r.Header }))
	defer apiserver.Close()
	f, err := New(&rest.Config{Host: apiserver.URL, BearerToken: "cloud", UserAgent: "cloud", Impersonate: rest.ImpersonationConfig{UserName: "cloud"}}, reach.Limits{}, nil, nil, nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	asNode := func(more ...string) http.Header {
		h := http.Header{"Authorization": {"Bearer cloud"}, "Impersonate-User": {"system:node:n"}, "Impersonate-Group": {"system:nodes", "system:authenticated"}}
		for i := 0; i < len(more); i += 2 {
			h.Set(more[i], more[i+1])
		}
		return h
	}
	forged := http.Header{
		"connection": {"Impersonate-User, Impersonate-Group, Authorization"}, "upgrade": {"h2c"}, "x-remote-user": {"root"}, "X-Remote-Group": {"system:masters"},
		"Sec-WebSocket-Protocol": {"base64url.bearer.authorization.k8s.io.b3RoZXI"},
	}
	for name, c := range map[string]struct {
		asked protocol.Request
		// want is nil if the request must be refused.
		want http.Header
	}{
		"anonymous":                  {protocol.Request{Header: forged}, http.Header{}},
		"a token that is not vetted": {protocol.Request{Header: http.Header{"authorization": {"Bearer other"}}}, http.Header{}},
		"a caller":                   {protocol.Request{Header: forged, Token: "own"}, http.Header{"Authorization": {"Bearer own"}}},
		"the node":                   {protocol.Request{Header: forged, AsNode: true}, asNode()},
		"the node with a password":   {protocol.Request{Header: http.Header{"Authorization": {"Basic a"}}, AsNode: true}, asNode()},
		"the node's upgrade":         {protocol.Request{Header: forged, AsNode: true, Upgrade: "websocket"}, asNode("Connection", "Upgrade", "Upgrade", "websocket")},
		"the node as another":        {asked: protocol.Request{Header: http.Header{"impersonate-uid": {"1"}}, AsNode: true}},
		"the node's other protocol":  {asked: protocol.Request{AsNode: true, Upgrade: "TLS/1.2"}},
		"further requests by h2c":    {asked: protocol.Request{Upgrade: "websocket, H2C"}},
		"a tunnel by CONNECT":        {asked: protocol.Request{Method: http.MethodConnect, AsNode: true, More: true}},
		"a second request line":      {asked: protocol.Request{URI: "/?a HTTP/1.0", AsNode: true}},
	} {
		if c.asked.URI == "" {
			c.asked.URI = "/api"
		}
		outgoing, err := f.prepare(t.Context(), &c.asked)
		if (err != nil) != (c.want == nil) {
			t.Errorf("%s: %v", name, err)
		}
		if err != nil {
			continue
		}
		response, err := f.upgrades.of("n", &c.asked).RoundTrip(outgoing)
		if err != nil {
			t.Fatal(err)
		}
		_ = response.Body.Close()
		if got := <-arrived; !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestCompressedAnswerIsUnpackedWithinABound(t *testing.T) {
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	_, _ = packer.Write(make([]byte, 2*maxAnswer))
	_ = packer.Close()
	if got := len(unpackStart(packed.Bytes())); got != maxAnswer {
		t.Errorf("got %d bytes", got)
	}
	if got := unpackStart([]byte("no gzip")); len(got) != 0 {
		t.Errorf("got %q", got)
	}
}
