package collection

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Watch reads the apiserver's events, which come one to a line. It must be closed.
type Watch struct {
	io.Closer
	collection *Collection
	lines      *bufio.Reader
}

// Event is a change or, without a record, a bookmark.
type Event struct {
	Type    watch.EventType
	Version uint64
	Record  *record.Record
}

// Watch asks for the events after a version, for a whole number of seconds.
func (c *Collection) Watch(ctx context.Context, from uint64, lasts time.Duration) (*Watch, error) {
	notReady := c.cluster.Ready(ctx)
	response, err := c.open(ctx, cluster.Call{Path: c.path(), Accept: c.acceptObject, Query: url.Values{ //nolint:bodyclose // the Watch closes it
		"watch": {"true"}, "allowWatchBookmarks": {"true"}, "resourceVersion": {formatVersion(from)}, "timeoutSeconds": {strconv.Itoa(int(lasts / time.Second))},
	}})
	if err != nil {
		return nil, c.refusal(err, notReady)
	}
	return &Watch{Closer: response.Body, collection: c, lines: bufio.NewReaderSize(response.Body, 32<<10)}, nil
}

// Next returns io.EOF only if the apiserver ended the watch in good order, and an ERROR event as an API error.
func (w *Watch) Next() (e Event, err error) {
	line, err := w.line()
	if err != nil {
		return e, err
	}
	if !gjson.ValidBytes(line) {
		return e, protocol.Unsupported.Because("the watch does not have one JSON event to a line")
	}
	object := gjson.GetBytes(line, "object")
	e.Type = watch.EventType(gjson.GetBytes(line, "type").Str)
	switch e.Type {
	case watch.Bookmark:
		e.Version, err = parseVersion(object.Get("metadata.resourceVersion").Str)
		return e, err
	case watch.Added, watch.Modified, watch.Deleted:
		e.Record, err = parseObject([]byte(object.Raw))
		if err == nil {
			e.Version = e.Record.Version
		}
		return e, err
	default:
		failure := &apierrors.StatusError{}
		if err := json.Unmarshal([]byte(object.Raw), &failure.ErrStatus); err != nil {
			return e, fmt.Errorf("the watch has an event of type %q: %w", e.Type, err)
		}
		w.collection.throttle.Note(failure)
		return e, failure
	}
}

// line is valid until the next call.
func (w *Watch) line() ([]byte, error) {
	var pieces [][]byte
	for size := 0; size <= protocol.MaxDownstream; {
		piece, err := w.lines.ReadSlice('\n')
		size += len(piece)
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
			pieces = append(pieces, slices.Clone(piece))
		case errors.Is(err, io.EOF) && size > 0:
			return nil, io.ErrUnexpectedEOF
		case pieces == nil:
			return piece, err
		default:
			return slices.Concat(append(pieces, piece)...), err
		}
	}
	return nil, unsupportedIf(fmt.Errorf("an event is %w", protocol.ErrTooLarge))
}
