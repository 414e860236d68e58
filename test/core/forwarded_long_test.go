//go:build core

package core

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"path"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/fakekubelet"
	"github.com/metarelay/metarelay/test/internal/site"
)

// recite answers with the request that it got.
func recite(w http.ResponseWriter, r *http.Request) {
	sum := sha256.New()
	size, err := io.Copy(sum, r.Body)
	if r.Header.Get("Audit-Id") != "mine" {
		r.Header.Del("Audit-Id")
	}
	// HTTP/2, which the cloud speaks to the apiserver, has its server take this one.
	r.Header.Del("Expect")
	var header strings.Builder
	_ = r.Header.Write(&header)
	w.Header().Set("Recited", fmt.Sprintf("%s %s length=%d got=%d %x %v %q trailer=%q",
		r.Method, r.RequestURI, r.ContentLength, size, sum.Sum(nil), err, header.String(), r.Trailer.Get("Sum")))
}

// asked is a request, of which the test writes every byte.
type asked struct {
	method, uri string
	header      http.Header
	body        string
	chunked     bool
	anonymous   bool
}

func (a asked) send(s *site.Site, c api.Client, root string) *http.Response {
	s.T.Helper()
	c.Header = a.header
	if a.anonymous {
		c = c.As("")
	}
	if a.chunked {
		c = c.With("Transfer-Encoding", "chunked")
	} else if a.body != "" {
		c = c.With("Content-Length", strconv.Itoa(len(a.body)))
	}
	conn, err := c.Begin(s.T.Context(), a.method, root+a.uri)
	s.Must(err)
	if a.header.Get("Expect") != "" {
		interim := conn.Answer(a.method)
		s.Must(site.Expect(interim.Code == http.StatusContinue, "got %s in place of 100", interim))
	}
	go func() {
		if !a.chunked {
			_, _ = io.WriteString(conn, a.body)
			return
		}
		chunks := httputil.NewChunkedWriter(conn)
		_, _ = io.WriteString(chunks, a.body)
		_ = chunks.Close()
		_, _ = io.WriteString(conn, "Sum: 1\r\n\r\n")
	}()
	response, err := conn.Response(a.method)
	// The apiserver passes its backend's on, after its own.
	for err == nil && response.StatusCode == http.StatusContinue {
		response, err = conn.Response(a.method)
	}
	s.Must(err)
	return response
}

// describeAnswer is all of an answer that does not depend on the moment.
func describeAnswer(response *http.Response) string {
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	response.Header.Del("Audit-Id")
	if response.Header.Get("Date") != backendDate {
		response.Header.Del("Date")
	}
	var header strings.Builder
	_ = response.Header.Write(&header)
	return fmt.Sprintf("%d, broken: %v, trailer: %v, %d bytes %x\n%s%.300s", response.StatusCode, err != nil, response.Trailer, len(body), sha256.Sum256(body), &header, body)
}

func (b behind) expectSameAnswer(a asked, want int) {
	b.T.Helper()
	for name, root := range b.roots {
		direct := a.send(b.Site, b.Cluster, root)
		if direct.StatusCode != want && want != 0 {
			b.T.Errorf("%s: %s %s is no test, as the apiserver answers %s", name, a.method, a.uri, describeAnswer(direct))
			continue
		}
		relayed := a.send(b.Site, b.edge.API, root) //nolint:bodyclose // describeAnswer closes it
		if got, want := describeAnswer(relayed), describeAnswer(direct); got != want {
			b.T.Errorf("%s: %s %s\ngot  %s\nwant %s", name, a.method, a.uri, got, want)
		}
	}
}

func TestForwardedRequestsArriveAsTheyWouldDirectly(t *testing.T) {
	b := newBehind(t, http.HandlerFunc(recite))
	b.Allow("system:anonymous", true, site.Rule("*", "*", "*"))
	b.AwaitCode(b.Cluster.As(""), b.roots["pod"]+"/ready", http.StatusOK)
	large := site.Noise("large", 5<<20)
	for _, a := range []asked{
		{method: "GET", uri: "/bare"},
		{method: "GET", uri: "/headers", header: http.Header{
			"Kubectl-Command": {"kubectl get"}, "Range": {"bytes=1-2"}, "Cookie": {"a=b; c=d"}, "Accept-Encoding": {"br, gzip"}, "Audit-Id": {"mine"},
			"Traceparent": {"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}, "X-Custom": {"one", "two", ""}, "x_lower": {"caf\xe9"},
			"User-Agent": {"mine"}, "Origin": {"https://example.com"}, "X-Forwarded-For": {"203.0.113.1"}, "If-Match": {`"a"`}, "Te": {"trailers"},
		}},
		{method: "GET", uri: "/hops", header: http.Header{"Connection": {"X-Hop, keep-alive"}, "X-Hop": {"1"}, "Keep-Alive": {"5"}, "Proxy-Authorization": {"Basic YTpi"}}},
		{method: "GET", uri: "/forged", header: http.Header{"X-Remote-User": {"root"}, "X-Remote-Extra-A": {"b"}, "X-Remote-Other": {"kept"}}},
		{method: "GET", uri: "/basic", anonymous: true, header: http.Header{"Authorization": {"Basic YTpi"}}},
		{method: "GET", uri: "/spaced", anonymous: true, header: http.Header{"Authorization": {"Bearer  token"}}},
		{method: "GET", uri: "/as", header: http.Header{"Impersonate-User": {"ann"}, "Impersonate-Group": {"system:masters"}, "Impersonate-Extra-A%2fb": {"c"}}},
		{method: "GET", uri: "/a%2Fb%20c/%c3%a9;d=e/"},
		{method: "GET", uri: "/query?b=%2f&a=1+2&a&c=[x]|#d"},
		{method: "GET", uri: "/empty?"},
		{method: "GET", uri: "/body", body: "even here"},
		{method: "HEAD", uri: "/head"},
		{method: "OPTIONS", uri: "/options"},
		{method: "DELETE", uri: "/delete", body: "{}"},
		{method: "POST", uri: "/nothing"},
		{method: "PATCH", uri: "/packed", body: "\x1f\x8b", header: http.Header{"Content-Encoding": {"gzip"}}},
		{method: "PUT", uri: "/large", body: large},
		{method: "POST", uri: "/chunked", body: "small", chunked: true, header: http.Header{"Trailer": {"Sum"}}},
		{method: "POST", uri: "/chunked", chunked: true},
		{method: "POST", uri: "/chunked", body: large, chunked: true},
	} {
		b.expectSameAnswer(a, http.StatusOK)
	}
	for _, a := range []asked{{method: "PROPFIND", uri: "/dav"}, {method: "TRACE", uri: "/trace"}, {method: "GET"}, {method: "GET", uri: "//a/../b"}} {
		b.expectSameAnswer(a, 0)
	}

	// The apiserver's own headers differ from time to time after a 100, so these compare only what has arrived.
	machines := path.Dir(path.Dir(b.roots["aggregated"]))
	sending := func(a asked, root string) func(api.Client) http.Header {
		return func(c api.Client) http.Header {
			response := a.send(b.Site, c, root)
			defer response.Body.Close()
			return response.Header
		}
	}
	for what, send := range map[string]func(api.Client) http.Header{
		"after 100 Continue":       sending(asked{method: "POST", uri: "/expect", body: "small", header: http.Header{"Expect": {"100-continue"}}}, b.roots["pod"]),
		"more than the node holds": sending(asked{method: "POST", body: large, chunked: true}, machines),
		"over HTTP/2":              func(c api.Client) http.Header { return b.Do(c, http.MethodPost, machines, large).Header },
	} {
		if got, want := send(b.edge.API).Get("Recited"), send(b.Cluster).Get("Recited"); got != want || want == "" {
			t.Errorf("%s:\ngot  %s\nwant %s", what, got, want)
		}
	}
}

const backendDate = "Tue, 01 Jan 2002 00:00:00 GMT"

func answerByName(w http.ResponseWriter, r *http.Request) {
	text, header := site.Noise("answer", 1<<20), w.Header()
	switch path.Base(r.URL.Path) {
	case "headers":
		header["Set-Cookie"], header["X-Custom"] = []string{"a=b", "c=d"}, []string{"one", "", "caf\xe9"}
		header.Set("Connection", "X-Hop")
		header.Set("X-Hop", "1")
		// Only a proxy subresource's own date travels.
		if !strings.HasPrefix(r.URL.Path, "/apis/") {
			header.Set("Date", backendDate)
		}
		w.WriteHeader(http.StatusTeapot)
	case "redirect":
		http.Redirect(w, r, "/elsewhere?a=b", http.StatusTemporaryRedirect)
	case "file":
		header.Set("Etag", `"tag"`)
		header.Set("Content-Type", "application/octet-stream")
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(text))
	case "gzip":
		header.Set("Content-Encoding", "gzip")
		header.Set("Content-Type", "application/octet-stream")
		packed := gzip.NewWriter(w)
		_, _ = io.WriteString(packed, text)
		_ = packed.Close()
	case "trailers":
		header.Set("Trailer", "Announced")
		_, _ = io.WriteString(w, text)
		header.Set("Announced", "yes")
		header.Set(http.TrailerPrefix+"Unannounced", "too")
	case "none":
		w.WriteHeader(http.StatusNoContent)
	}
}

func TestForwardedAnswersComeBackAsTheyWouldDirectly(t *testing.T) {
	b := newBehind(t, http.HandlerFunc(answerByName))
	b.expectSameAnswer(asked{method: "GET", uri: "/headers"}, http.StatusTeapot)
	b.expectSameAnswer(asked{method: "GET", uri: "/redirect"}, 0)
	b.expectSameAnswer(asked{method: "GET", uri: "/file"}, http.StatusOK)
	b.expectSameAnswer(asked{method: "HEAD", uri: "/file"}, http.StatusOK)
	b.expectSameAnswer(asked{method: "GET", uri: "/file", header: http.Header{"Range": {"bytes=10-19"}}}, http.StatusPartialContent)
	b.expectSameAnswer(asked{method: "GET", uri: "/file", header: http.Header{"If-None-Match": {`"tag"`}}}, http.StatusNotModified)
	b.expectSameAnswer(asked{method: "POST", uri: "/gzip", header: http.Header{"Accept-Encoding": {"gzip"}}}, http.StatusOK)
	b.expectSameAnswer(asked{method: "GET", uri: "/trailers"}, http.StatusOK)
	b.expectSameAnswer(asked{method: "DELETE", uri: "/none"}, http.StatusNoContent)
}

// converse answers each line of a request as it comes, and breaks off at "break".
func converse(w http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(w)
	_ = control.EnableFullDuplex()
	for lines := bufio.NewScanner(r.Body); lines.Scan(); {
		if lines.Text() == "break" {
			panic(http.ErrAbortHandler)
		}
		fmt.Fprintln(w, "heard", lines.Text())
		_ = control.Flush()
	}
}

// hold returns the error that a conversation's answer ends with.
func hold(s *site.Site, c api.Client, uri, lastLine string) error {
	s.T.Helper()
	body, lines := io.Pipe()
	request, err := http.NewRequestWithContext(s.T.Context(), http.MethodPost, c.URL+uri, body)
	s.Must(err)
	request.Header.Set("Authorization", "Bearer "+c.Token)
	defer time.AfterFunc(site.Patience, func() { lines.CloseWithError(errors.New("no answer came")) }).Stop()
	go fmt.Fprintln(lines, "0")
	response, err := c.HTTP.Do(request)
	s.Must(err)
	defer response.Body.Close()
	answers := bufio.NewReader(response.Body)
	for i, next := range []string{"1", lastLine} {
		got, err := answers.ReadString('\n')
		s.Must(site.Expect(got == fmt.Sprintln("heard", i), "%s%s said %q, %v", c.URL, uri, got, err))
		fmt.Fprintln(lines, next)
	}
	s.Must(lines.Close())
	_, err = io.ReadAll(answers)
	return err
}

func TestBodiesStreamInBothDirectionsAtOnce(t *testing.T) {
	b := newBehind(t, http.HandlerFunc(converse))
	for name, root := range b.roots {
		for _, c := range []api.Client{b.Cluster, b.edge.API, b.edge.API.OverHTTP1()} {
			b.Must(hold(b.Site, c, root+"/converse", "bye"))
			if hold(b.Site, c, root+"/converse", "break") == nil {
				t.Errorf("%s at %s: an answer that broke off was passed off as whole", name, c.URL)
			}
		}
	}
}

func TestRefusedUploadStaysOffTheLinkAndBrokenOneIsNotTakenForWhole(t *testing.T) {
	begun, ended := make(chan struct{}, 1), make(chan error, 1)
	b := newBehind(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = r.Body.Read(make([]byte, 1))
		begun <- struct{}{}
		_, err := io.Copy(io.Discard, r.Body)
		ended <- err
	}))
	nobody, uri := b.Account("nobody"), b.roots["pod"]+"/upload"
	conn, err := b.edge.API.As(nobody.Token).With("Expect", "100-continue").With("Content-Length", "1000000").Begin(t.Context(), http.MethodPut, uri)
	b.Must(err)
	b.ExpectStatus(conn.Answer(http.MethodPut), http.StatusForbidden, nobody.User)

	large := site.Noise("refused", 20<<20)
	crossed := crossing(b.edge, func() {
		b.ExpectStatus(b.edge.API.As("wrong").Do(t.Context(), http.MethodPut, uri, large), http.StatusUnauthorized)
		refused := asked{method: http.MethodPut, body: large, anonymous: true}.send(b.Site, b.edge.API, uri)
		defer refused.Body.Close()
		b.Must(site.Expect(refused.StatusCode == http.StatusForbidden && refused.Close, "got %v", refused))
	})
	if crossed > 1<<20 {
		t.Errorf("%d bytes crossed for two refusals", crossed)
	}

	for _, breakOff := range []func(*api.Conn){
		func(conn *api.Conn) { _ = conn.Close() },
		func(conn *api.Conn) {
			fmt.Fprint(conn, "no chunk\r\n")
			b.ExpectStatus(conn.Answer(http.MethodPut), http.StatusBadRequest, "cannot read the request's body")
		},
		func(conn *api.Conn) {
			b.Cut(b.edge)
			b.ExpectStatus(conn.Answer(http.MethodPut), http.StatusServiceUnavailable, "the outcome of this request is unknown")
		},
	} {
		conn, err := b.edge.API.With("Transfer-Encoding", "chunked").Begin(t.Context(), http.MethodPut, uri)
		b.Must(err)
		fmt.Fprint(conn, "5\r\nstart\r\n")
		<-begun
		breakOff(conn)
		b.Must(site.Expect(<-ended != nil, "the backend took a part for the whole"))
	}
	b.ExpectStatus(b.edge.API.Do(t.Context(), http.MethodPut, uri, large), http.StatusServiceUnavailable, "did not send this request")
}

func TestStalledUploadHoldsUpNoWriteOnItsConnection(t *testing.T) {
	b := newBehind(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-t.Context().Done() }))
	b.Get(b.edge.API, b.Path("configmaps"))
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPut, b.edge.API.URL+b.roots["pod"]+"/upload", noise(1<<40))
	b.Must(err)
	request.Header.Set("Authorization", "Bearer "+b.Cluster.Token)
	go b.edge.API.HTTP.Do(request) //nolint:errcheck // it is never answered
	b.Until("the upload to begin", func() bool { return b.edge.Link.Bytes() > 1<<20 })
	awaitQuiet(b.Site, b.edge)
	b.Do(b.edge.API, http.MethodPost, b.Path("configmaps"), `{"metadata":{"name":"a"},"data":{"value":"`+site.Noise("a", 500_000)+`"}}`)
}

func TestUpgradesReachPodsServicesNodesAndAggregatedAPIs(t *testing.T) {
	const event = `{"type":"ADDED","object":{}}`
	b := newBehind(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !r.URL.Query().Has("watch") {
			fakekubelet.Raw(fakekubelet.Echo).ServeHTTP(w, r)
		} else if conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{InsecureSkipVerify: true}); err == nil {
			_ = conn.Write(r.Context(), websocket.MessageText, []byte(event))
			_ = conn.Close(websocket.StatusNormalClosure, "")
		}
	}))
	for name, root := range b.roots {
		for _, protocol := range []string{"SPDY/3.1", "websocket", "tcp"} {
			conn, answer := b.edge.API.Upgrade(t.Context(), http.MethodPost, root+"/echo", protocol)
			b.Must(site.Expect(answer.Code == http.StatusSwitchingProtocols && answer.Header.Get("Upgrade") == protocol, "%s, %s: got %s", name, protocol, answer))
			b.Must(echoes(conn, 100_000))
		}
	}
	socket, err := b.edge.API.Dial(t.Context(), path.Dir(path.Dir(b.roots["aggregated"]))+"?watch=true")
	b.Must(err)
	socket.Record()
	if got := socket.Messages(); len(got) != 1 || got[0].Data != event {
		t.Errorf("the aggregated watch got %v and %v", got, socket.End())
	}
}

func TestWriteIsSettledByItsCompressedAnswer(t *testing.T) {
	s := newQuietSite(t)
	maps, apiserver := s.Path("configmaps"), toApiserver(s)
	// A cloud that cannot read the version in a write's answer has to list for it.
	var lists atomic.Int32
	edge := edgeThrough(s, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet && r.URL.Path == maps && !r.URL.Query().Has("watch") {
			lists.Add(1)
		}
		apiserver.ServeHTTP(w, r)
	}))
	follow(s, edge.API, maps)
	s.Get(edge.API, maps)
	before := lists.Load()
	value := strings.Repeat("large ", 50_000)
	answer := s.Do(edge.API.With("Accept-Encoding", "gzip"), http.MethodPost, maps, `{"metadata":{"generateName":"a-"},"data":{"value":"`+value+`"}}`)
	listed := site.Names(s.Get(edge.API, maps))
	unpacked, err := gzip.NewReader(bytes.NewReader(answer.Body))
	s.Must(errors.Join(err, site.Expect(answer.Header.Get("Content-Encoding") == "gzip", "the answer has %v", answer.Header)))
	object, err := io.ReadAll(unpacked)
	s.Must(err)
	if name := gjson.GetBytes(object, "metadata.name").Str; name == "" || listed != name || lists.Load() != before {
		t.Errorf("after making %q, the node has %q, and the cloud has listed %d times", name, listed, lists.Load()-before)
	}
}
