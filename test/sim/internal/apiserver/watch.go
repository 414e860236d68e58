package apiserver

import (
	"cmp"
	"fmt"
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	defaultWatchSeconds = 1800
	// A watch gets a bookmark every minute, and one shortly before its timeout.
	bookmarkEvery, lastBookmark = time.Minute, 2 * time.Second
)

// watcher is a watch whose headers have been sent.
type watcher struct {
	*call
	selected selection
	// sent is the version up to which the client has all events.
	sent uint64
	ends time.Time
}

func (c *call) serveWatch() error {
	selected, err := c.selection()
	if err != nil {
		return err
	}
	seconds := cmp.Or(c.number("timeoutSeconds"), defaultWatchSeconds)
	w := &watcher{call: c, selected: selected, sent: c.number("resourceVersion"), ends: time.Now().Add(time.Duration(seconds) * time.Second)}
	c.w.WriteHeader(http.StatusOK)
	w.flush()
	initial := c.r.URL.Query().Get("sendInitialEvents")
	switch {
	case !w.mayGoOn():
	case initial == "true" || initial == "" && w.sent == 0:
		w.sendState(initial == "true")
		w.follow()
	case w.sent == 0:
		w.sent = c.since(c.resource, 0).latest
		w.follow()
	case w.sent < c.since(c.resource, w.sent).compacted:
		_, status := statusOf(tooOld(w.sent))
		w.send(watch.Error, status)
	default:
		w.follow()
	}
	return nil
}

// mayGoOn waits while the path is silent or its watches are frozen.
func (w *watcher) mayGoOn() bool {
	return w.path.Requests.pass(w.r.Context()) && w.path.Watches.pass(w.r.Context())
}

func (w *watcher) send(kind watch.EventType, object []byte) {
	fmt.Fprintf(w.w, `{"type":%q,"object":%s}`+"\n", kind, object)
}

func (w *watcher) flush() { _ = http.NewResponseController(w.w).Flush() } // a client that has gone ends the context

func (w *watcher) sendBookmark(annotations map[string]string) {
	if w.r.URL.Query().Get("allowWatchBookmarks") == "true" {
		w.send(watch.Bookmark, w.renderObject((&object{meta: metav1.ObjectMeta{Annotations: annotations}}).at(w.sent)))
	}
}

func (w *watcher) sendState(withBookmark bool) {
	var objects []*object
	objects, w.sent, _ = w.list(w.resource, 0) // the latest version is never too old
	for _, o := range objects {
		if w.selected.has(o) {
			w.send(watch.Added, w.renderObject(o))
		}
	}
	if withBookmark {
		w.sendBookmark(map[string]string{metav1.InitialEventsAnnotationKey: "true"})
	}
}

func (w *watcher) untilBookmark() time.Duration {
	if left := time.Until(w.ends) - lastBookmark; left > 0 {
		return min(left, bookmarkEvery)
	}
	return bookmarkEvery
}

func (w *watcher) follow() {
	timeout, bookmark := time.After(time.Until(w.ends)), time.After(w.untilBookmark())
	for bookmarkDue, over := false, false; w.mayGoOn() && !over; {
		news := w.since(w.resource, w.sent)
		for _, c := range news.changes {
			if kind, o := w.selected.event(c); o != nil {
				w.send(kind, w.renderObject(o))
			}
		}
		w.sent = max(w.sent, news.latest)
		if bookmarkDue && w.sent == news.latest {
			w.sendBookmark(nil)
		}
		bookmarkDue = false
		w.flush()
		select {
		case <-news.more:
		case <-bookmark:
			bookmarkDue, bookmark = true, time.After(w.untilBookmark())
		case <-timeout:
			over = true
		case <-w.r.Context().Done():
		}
	}
}
