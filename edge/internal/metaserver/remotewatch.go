package metaserver

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/view"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// The apiserver sends a bookmark 2 s before a watch's timeout, so a short watch soon shows how far it is.
	firstBackfillSeconds = 3
	remoteWatchSeconds   = 600
	remotePause          = time.Second
)

var errEnough = errors.New("the view takes over")

// remoteEvent is an event from the apiserver.
type remoteEvent struct {
	kind    watch.EventType
	version uint64
	object  []byte
}

// ownRequest is a GET of the watch's scope, as the caller.
func (w *watcher) ownRequest(accept string, query url.Values) *protocol.Request {
	for name, values := range w.scope.Query() {
		query[name] = values
	}
	if include := w.r.URL.Query().Get("includeObject"); include != "" {
		query.Set("includeObject", include)
	}
	request := w.request()
	request.URI = (&url.URL{Path: w.scope.Path(), RawQuery: query.Encode()}).RequestURI()
	request.Header["Accept"] = []string{accept}
	return request
}

// remoteWatch passes the apiserver's events after a version to each. It returns nil if the apiserver ends the watch.
func (w *watcher) remoteWatch(accept string, from uint64, seconds int, each func(remoteEvent) error) error {
	response, err := w.Uplink.RoundTrip(w.ctx, w.ctx, w.ownRequest(accept, url.Values{
		"watch": {"true"}, "allowWatchBookmarks": {"true"}, "resourceVersion": {strconv.FormatUint(from, 10)}, "timeoutSeconds": {strconv.Itoa(seconds)},
	}))
	if err != nil {
		return err
	}
	defer response.Close()
	lines := bufio.NewScanner(response)
	lines.Buffer(nil, protocol.MaxDownstream)
	if response.Status != http.StatusOK {
		body, _ := io.ReadAll(io.LimitReader(response, 1<<20)) // the code says enough without it
		return remoteStatus(body, response.Status)
	}
	for lines.Scan() && lines.Err() == nil {
		e := remoteEvent{kind: watch.EventType(gjson.GetBytes(lines.Bytes(), "type").Str), object: []byte(gjson.GetBytes(lines.Bytes(), "object").Raw)}
		if e.kind == watch.Error {
			return remoteStatus(e.object, http.StatusInternalServerError)
		}
		if e.version, err = record.ParseVersion(gjson.GetBytes(e.object, "metadata.resourceVersion").Str); err != nil {
			return err
		}
		if err := errors.Join(each(e), w.send()); err != nil {
			return err
		}
	}
	return lines.Err()
}

func remoteStatus(body []byte, code int) error {
	var s metav1.Status
	if json.Unmarshal(body, &s) != nil || s.Code == 0 {
		return fmt.Errorf("the apiserver answered %d", code)
	}
	return &apierrors.StatusError{ErrStatus: s}
}

// backfill serves a watch from a version that the view's history does not reach
// back to. The apiserver's events are passed on until the view can take over.
func (w *watcher) backfill(from uint64) (cursor *view.Cursor, err error) {
	for seconds := firstBackfillSeconds; err == nil; seconds = min(2*seconds, remoteWatchSeconds) {
		began := time.Now()
		err = w.remoteWatch(runtime.ContentTypeJSON, from, seconds, func(e remoteEvent) error {
			if e.kind != watch.Bookmark {
				object, err := record.Parse(e.object)
				if err == nil {
					err = w.add(w.format.Event(e.kind, object))
				}
				if err != nil {
					return err
				}
			}
			from = max(from, e.version)
			if cursor, _ = w.reader.Resume(from); cursor != nil {
				return errEnough
			}
			return nil
		})
		if err == nil {
			w.pause(began)
		}
	}
	if cursor != nil {
		return cursor, nil
	}
	if apierrors.IsResourceExpired(err) || errors.Is(err, errClientGone) {
		return nil, err
	}
	return nil, fmt.Errorf("%w, and the apiserver cannot be asked: %s", view.ErrExpired, err.Error())
}

// pause keeps attempts that end at once from following each other at once.
func (w *watcher) pause(began time.Time) {
	select {
	case <-time.After(time.Until(began.Add(remotePause))):
	case <-w.ctx.Done():
	}
}

// tables serves a watch of tables from the apiserver, whose printers alone know
// every column, and takes that up again after each outage. Where the apiserver no
// longer has the events, the view's are rendered here.
func (w *watcher) tables(initial bool, state view.State, cursor *view.Cursor) (err error) {
	accept, from := w.r.Header.Get("Accept"), w.version
	if from == 0 {
		from = state.Version
	}
	if initial {
		if from, err = w.initialTables(accept, state); err != nil {
			return err
		}
	}
	if cursor != nil {
		cursor.Close()
	}
	for w.send() == nil && w.Uplink.AwaitOnline(w.ctx) == nil {
		began := time.Now()
		err := w.remoteWatch(accept, from, remoteWatchSeconds, func(e remoteEvent) error {
			if from = max(from, e.version); e.kind == watch.Bookmark && !w.options.AllowWatchBookmarks {
				return nil
			}
			return w.add(render.RawEvent(e.kind, e.object), nil)
		})
		if apierrors.IsNotFound(err) || errors.Is(err, errClientGone) {
			return nil
		}
		if apierrors.IsResourceExpired(err) || apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) || protocol.CloudForbidden.Is(err) {
			return w.localTables(from, err)
		}
		w.pause(began)
	}
	return nil
}

func (w *watcher) localTables(from uint64, remoteErr error) error {
	cursor, err := w.reader.Resume(from)
	if err != nil || apierrors.IsForbidden(remoteErr) {
		if cursor != nil {
			cursor.Close()
		}
		return remoteErr
	}
	defer cursor.Close()
	return w.follow(cursor)
}

// initialTables sends one table for each object that exists, and returns their version.
func (w *watcher) initialTables(accept string, state view.State) (uint64, error) {
	response, body, err := w.fetch(w.ctx, w.ownRequest(accept, url.Values{"pretty": {"false"}}), tableWait)
	var table metav1.Table
	if err != nil || response.Status != http.StatusOK || json.Unmarshal(body, &table) != nil {
		return state.Version, w.sendState(state)
	}
	version, err := record.ParseVersion(table.ResourceVersion)
	for _, row := range table.Rows {
		one := metav1.Table{TypeMeta: table.TypeMeta, ColumnDefinitions: table.ColumnDefinitions, Rows: []metav1.TableRow{row}}
		one.ResourceVersion = gjson.GetBytes(row.Object.Raw, "metadata.resourceVersion").Str
		text, failed := json.Marshal(one)
		if failed = w.add(render.RawEvent(watch.Added, text), failed); failed != nil {
			return 0, failed
		}
		table.ColumnDefinitions = nil
	}
	if err == nil {
		err = w.bookmark(version, true)
	}
	return version, err
}
