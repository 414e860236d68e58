package source

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/internal/jsonlist"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// tables serves a watch of tables from the apiserver, whose printers alone know every column, and takes
// that up again after each outage. Where the apiserver no longer has the events, a view's are rendered here.
func (w *relay) tables(ctx context.Context, to Sink, first *Answer) error {
	at, err := w.firstTables(ctx, to, first)
	first.Close()
	if err == nil {
		err = to.Flush()
	}
	for err == nil && w.Uplink.AwaitOnline(ctx) == nil {
		began := time.Now()
		ended := w.Upstream.events(ctx, &w.read, at, remoteWatchSeconds, func(e remoteEvent) error {
			err = w.pass(to, at, e)
			at = max(at, e.version)
			return err
		})
		switch {
		case apierrors.IsNotFound(ended):
			return nil
		case apierrors.IsForbidden(ended):
			return ended
		case apierrors.IsResourceExpired(ended) || apierrors.IsUnauthorized(ended) || protocol.CloudForbidden.Is(ended) || errors.Is(ended, ErrBusy):
			return w.localTables(ctx, to, at, ended)
		}
		w.pause(ctx, time.Until(began.Add(time.Second)))
	}
	return err
}

func (w *relay) localTables(ctx context.Context, to Sink, from uint64, remoteErr error) error {
	w.read.Version, w.read.Initial = from, false
	leg, err := w.Local.Watch(ctx, &w.read)
	if err != nil {
		return remoteErr
	}
	if leg.Events == nil {
		leg.Close()
		return remoteErr
	}
	return w.run(ctx, to, leg)
}

// firstTables sends what the watch begins with, and returns the version that it goes on from.
func (w *relay) firstTables(ctx context.Context, to Sink, first *Answer) (uint64, error) {
	if w.claimed != 0 {
		return w.read.Version, nil
	}
	if !w.read.Initial {
		return first.state(to)
	}
	response, err := w.Upstream.Try(ctx, ownRequest(&w.read, url.Values{"pretty": {"false"}}), tableWait)
	if err != nil {
		return first.state(to)
	}
	defer response.Close()
	if response.Status != http.StatusOK {
		return first.state(to)
	}
	version, err := sendRows(json.NewDecoder(response.Body), to)
	if err == nil && w.read.Bookmarks {
		err = to.Send(Event{Type: watch.Bookmark, Version: version, EndsState: true})
	}
	return version, err
}

// sendRows sends each row of a table as a table of its own, and returns their version. It holds one row at a time.
func sendRows(from *json.Decoder, to Sink) (uint64, error) {
	var table metav1.Table
	members := map[json.Token]func() error{
		"kind":              func() error { return from.Decode(&table.Kind) },
		"apiVersion":        func() error { return from.Decode(&table.APIVersion) },
		"metadata":          func() error { return from.Decode(&table.ListMeta) },
		"columnDefinitions": func() error { return from.Decode(&table.ColumnDefinitions) },
		"rows":              func() error { return jsonlist.EachMember(from, func() error { return sendRow(from, &table, to) }) },
	}
	err := jsonlist.EachMember(from, func() error {
		name, err := from.Token()
		if read := members[name]; err == nil && read != nil {
			return read()
		}
		return errors.Join(err, from.Decode(new(json.RawMessage)))
	})
	if err != nil {
		return 0, err
	}
	return record.ParseVersion(table.ResourceVersion)
}

func sendRow(from *json.Decoder, table *metav1.Table, to Sink) error {
	one := metav1.Table{TypeMeta: table.TypeMeta, ColumnDefinitions: table.ColumnDefinitions, Rows: make([]metav1.TableRow, 1)}
	if err := from.Decode(&one.Rows[0]); err != nil {
		return err
	}
	one.ResourceVersion = gjson.GetBytes(one.Rows[0].Object.Raw, "metadata.resourceVersion").Str
	table.ColumnDefinitions = nil
	text, err := json.Marshal(one)
	if err != nil {
		return err
	}
	return to.Send(Event{Type: watch.Added, Table: text})
}
