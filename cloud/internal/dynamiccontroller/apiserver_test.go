package dynamiccontroller

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

var secrets = &protocol.Resource{Namespaced: true, Fields: []protocol.Field{{Name: selector.NamespaceField}, {Name: "type", Paths: []string{"type"}}}}

// secret is what a test says of one.
type secret struct {
	name, label, kind string
	size              int
}

type change struct {
	secret
	version uint64
	deleted bool
}

// apiserver is a model of one that has only Secrets, in one namespace. It is its clients' transport.
type apiserver struct {
	mu      sync.Mutex
	version uint64
	changes []change
	grown   chan struct{}
	// release is in every object's text, and so changes how they read.
	release string
	// answer, if it returns a code, answers a call for Secrets in the apiserver's place. It is called without mu.
	answer func(*http.Request) (code int, retryAfter string)
	// watchDelay holds each event back.
	watchDelay time.Duration
	calls      []string
}

func newAPIServer() *apiserver {
	return &apiserver{version: 100, grown: make(chan struct{}), release: "1"}
}

func (a *apiserver) with(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
}

func (a *apiserver) put(s secret) uint64 { return a.commit(change{secret: s}) }

func (a *apiserver) remove(name string) uint64 {
	return a.commit(change{secret: secret{name: name}, deleted: true})
}

func (a *apiserver) commit(c change) uint64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.version++
	c.version = a.version
	if _, exists := a.stateAt(a.version)[c.name]; exists || !c.deleted {
		a.changes = append(a.changes, c)
	}
	close(a.grown)
	a.grown = make(chan struct{})
	return a.version
}

func (a *apiserver) stateAt(version uint64) map[string]change {
	state := map[string]change{}
	for _, c := range a.changes {
		switch {
		case c.version > version:
		case c.deleted:
			delete(state, c.name)
		default:
			state[c.name] = c
		}
	}
	return state
}

func (a *apiserver) json(c change) string {
	return fmt.Sprintf(`{"kind":"Secret","apiVersion":"v1","metadata":{"name":%q,"namespace":"n","uid":"uid-%[1]s","resourceVersion":"%d","labels":{"l":%q}},"data":%q,"release":%q,"type":%q}`,
		c.name, c.version, c.label, strings.Repeat("x", c.size), a.release, c.kind)
}

// selected returns a scope's objects at a version, in key order. The caller holds mu.
func (a *apiserver) selected(scope protocol.Scope, version uint64) (records []*record.Record) {
	matcher := must(must(selector.Parse(scope)).Bind(secrets))
	state := a.stateAt(version)
	for _, name := range slices.Sorted(maps.Keys(state)) {
		if r := must(record.Parse([]byte(a.json(state[name])))); r.In(matcher) {
			records = append(records, r)
		}
	}
	return records
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// count returns how many calls for Secrets have had all the texts in their query.
func (a *apiserver) count(texts ...string) (calls int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, query := range a.calls {
		if !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(query, text) }) {
			calls++
		}
	}
	return calls
}

func (a *apiserver) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	if !strings.HasSuffix(r.URL.Path, "/secrets") {
		// As over a network, the subscriber that caused the call has had its turn before the answer comes.
		time.Sleep(time.Microsecond)
		fmt.Fprint(w, `{"resources":[{"name":"secrets","kind":"Secret","namespaced":true,"verbs":["list","watch"]}]}`)
		return w.Result(), nil
	}
	var answer func(*http.Request) (int, string)
	a.with(func() { a.calls, answer = append(a.calls, r.URL.RawQuery+"&"), a.answer })
	if answer != nil {
		if code, retryAfter := answer(r); code != 0 {
			w.Header().Set("Retry-After", retryAfter)
			w.WriteHeader(code)
			return w.Result(), nil
		}
	}
	if !isWatch(r) {
		a.list(w, r)
		return w.Result(), r.Context().Err()
	}
	response := w.Result()
	body, events := io.Pipe()
	response.Body = body
	go func() { events.CloseWithError(a.watch(events, r)) }()
	return response, nil
}

func isWatch(r *http.Request) bool { return r.URL.Query().Has("watch") }

func (a *apiserver) list(w io.Writer, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	query, version, skip := r.URL.Query(), a.version, 0
	_, _ = fmt.Sscanf(query.Get("continue"), "%d-%d", &version, &skip) // the first page has none
	records := a.selected(protocol.Scope{Version: "v1", Resource: "secrets", Labels: query.Get("labelSelector"), Fields: query.Get("fieldSelector")}, version)[skip:]
	var next string
	if limit, _ := strconv.Atoi(query.Get("limit")); limit > 0 && len(records) > limit {
		records, next = records[:limit], fmt.Sprint(version, "-", skip+limit)
	}
	items := make([]string, len(records))
	for i, r := range records {
		items[i] = strings.Replace(string(r.JSON), `"kind":"Secret","apiVersion":"v1",`, "", 1)
	}
	fmt.Fprintf(w, `{"kind":"SecretList","metadata":{"resourceVersion":"%d","continue":%q},"items":[%s]}`, version, next, strings.Join(items, ","))
}

func (a *apiserver) watch(w io.Writer, r *http.Request) error {
	sent := must(strconv.ParseUint(r.URL.Query().Get("resourceVersion"), 10, 64))
	lasts := must(time.ParseDuration(r.URL.Query().Get("timeoutSeconds") + "s"))
	bookmark, end := time.After(lasts-2*time.Second), time.After(lasts)
	for withBookmark := false; ; {
		var lines string
		a.mu.Lock()
		for _, c := range a.changes {
			if c.version > sent {
				lines += fmt.Sprintf(`{"type":%q,"object":%s}`+"\n", map[bool]string{false: "MODIFIED", true: "DELETED"}[c.deleted], a.json(c))
			}
		}
		sent = max(sent, a.version)
		grown, delay := a.grown, a.watchDelay
		a.mu.Unlock()
		if withBookmark {
			lines += fmt.Sprintf(`{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"%d"}}}`+"\n", sent)
		}
		if lines != "" {
			sleep(r.Context(), delay)
			if _, err := io.WriteString(w, lines); err != nil {
				return err
			}
		}
		withBookmark = false
		select {
		case <-grown:
		case <-bookmark:
			withBookmark = true
		case <-end:
			return nil
		case <-r.Context().Done():
			return r.Context().Err()
		}
	}
}
