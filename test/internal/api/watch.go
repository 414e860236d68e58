package api

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"

	"github.com/tidwall/gjson"
)

// Event is one line of a watch.
type Event struct {
	Type, Name string
	Version    uint64
	// Object is the JSON as it came.
	Object string
}

func (e Event) String() string { return fmt.Sprintf("%s %s@%d", e.Type, e.Name, e.Version) }

// Get reads a path in the object.
func (e Event) Get(path string) gjson.Result { return gjson.Get(e.Object, path) }

// ParseEvent reads one line of a watch.
func ParseEvent(line []byte) Event {
	object := gjson.GetBytes(line, "object")
	return Event{gjson.GetBytes(line, "type").Str, object.Get("metadata.name").Str, VersionOf(object), object.Raw}
}

// Watch records a watch's events.
type Watch struct {
	Header http.Header
	stop   context.CancelFunc
	done   chan struct{}

	mu     sync.Mutex
	events []Event
}

// Watch starts a watch of a collection. It returns once the server has answered.
func (c Client) Watch(ctx context.Context, uri string) (*Watch, error) {
	ctx, stop := context.WithCancel(ctx)
	response, err := c.Open(ctx, http.MethodGet, Query(uri, "watch=true"), "") //nolint:bodyclose // closed below
	if err != nil {
		stop()
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		defer stop()
		body, _ := io.ReadAll(response.Body) // the code says enough without it
		return nil, Answer{Code: response.StatusCode, Body: body}.Err()
	}
	w := &Watch{Header: response.Header, stop: stop, done: make(chan struct{})}
	go func() {
		defer close(w.done)
		defer stop()
		for lines := bufio.NewReader(response.Body); ; {
			line, err := lines.ReadBytes('\n')
			if err != nil {
				return
			}
			w.mu.Lock()
			w.events = append(w.events, ParseEvent(line))
			w.mu.Unlock()
		}
	}()
	return w, nil
}

// All returns the events so far.
func (w *Watch) All() []Event {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.events)
}

// Changes returns the events so far, without bookmarks.
func (w *Watch) Changes() []Event {
	return slices.DeleteFunc(w.All(), func(e Event) bool { return e.Type == "BOOKMARK" })
}

// Done is closed when the stream has ended.
func (w *Watch) Done() <-chan struct{} { return w.done }

// Ended says whether the stream has ended.
func (w *Watch) Ended() bool {
	select {
	case <-w.done:
		return true
	default:
		return false
	}
}

// Stop ends the watch.
func (w *Watch) Stop() {
	w.stop()
	<-w.done
}
