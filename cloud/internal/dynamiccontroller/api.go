package dynamiccontroller

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"path"
	"slices"
	"strconv"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	pageSize     = 500
	maxPageBytes = 1 << 30
)

// target is what one informer follows: a resource, in one namespace if the cloud is confined.
type target struct {
	gvr       schema.GroupVersionResource
	namespace string
}

// api lists and watches a target as JSON, which it does not decode.
type api struct {
	cluster *cluster.Cluster
	limits  reach.Limits
	target
}

func formatVersion(version uint64) string { return strconv.FormatUint(version, 10) }

func (a api) groupPath() string {
	if a.gvr.Group == "" {
		return path.Join("/api", a.gvr.Version)
	}
	return path.Join("/apis", a.gvr.Group, a.gvr.Version)
}

func (a api) path() string {
	if a.namespace != "" {
		return path.Join(a.groupPath(), "namespaces", a.namespace, a.gvr.Resource)
	}
	return path.Join(a.groupPath(), a.gvr.Resource)
}

// list returns the current state of the resource, or of a scope in it.
func (a api) list(ctx context.Context, resource *protocol.Resource, within *selector.Selector) ([]*record.Record, uint64, error) {
	collection, query := a.path(), url.Values{}
	if within != nil {
		collection, query = within.Path(), within.Query()
	}
	query.Set("limit", strconv.Itoa(pageSize))
	// A built-in kind has its type in a watch and a get, but not as an item of a list.
	typed := fmt.Sprintf(`{"kind":%q,"apiVersion":%q,`, resource.Kind, a.gvr.GroupVersion())
	notReady := a.cluster.Ready(ctx)
	var records []*record.Record
	for {
		page, err := a.page(ctx, collection, query)
		if err != nil {
			return nil, 0, a.refusal(err, notReady)
		}
		for _, item := range page.Items {
			if !gjson.GetBytes(item, "kind").Exists() {
				item = slices.Concat([]byte(typed), item[1:])
			}
			r, err := parseObject(item)
			if err != nil {
				return nil, 0, err
			}
			records = append(records, r)
		}
		if page.Metadata.Continue == "" {
			version, err := record.ParseVersion(page.Metadata.ResourceVersion)
			return records, version, unsupportedIf(err)
		}
		query = maps.Clone(query)
		query.Set("continue", page.Metadata.Continue)
	}
}

type listPage struct {
	Metadata metav1.ListMeta   `json:"metadata"`
	Items    []json.RawMessage `json:"items"`
}

func (a api) page(ctx context.Context, collection string, query url.Values) (page listPage, err error) {
	body, err := a.cluster.Stream(ctx, collection, query)
	if err != nil {
		return page, err
	}
	defer body.Close()
	err = json.NewDecoder(io.LimitReader(body, maxPageBytes)).Decode(&page)
	return page, err
}

func parseObject(object []byte) (*record.Record, error) {
	if len(object) > protocol.MaxObject {
		return nil, unsupportedIf(fmt.Errorf("an object of %d bytes is %w", len(object), protocol.ErrTooLarge))
	}
	r, err := record.Parse(object)
	return r, unsupportedIf(err)
}

func unsupportedIf(err error) error {
	if err == nil {
		return nil
	}
	return protocol.Unsupported.Because(err.Error())
}

// watch watches from a version, or from 0 as a streaming list of the current state.
func (a api) watch(ctx context.Context, from uint64, timeoutSeconds int64) (*eventStream, error) {
	query := url.Values{"watch": {"true"}, "allowWatchBookmarks": {"true"}, "timeoutSeconds": {strconv.FormatInt(timeoutSeconds, 10)}}
	if from == 0 {
		query.Set("sendInitialEvents", "true")
		query.Set("resourceVersionMatch", string(metav1.ResourceVersionMatchNotOlderThan))
	} else {
		query.Set("resourceVersion", formatVersion(from))
	}
	ctx, cancel := context.WithCancel(ctx)
	body, err := a.cluster.Stream(ctx, a.path(), query)
	if err != nil {
		cancel()
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = body.Close() }) // it was only read
	return &eventStream{lines: bufio.NewReaderSize(body, 32<<10), close: cancel}, nil
}

// eventStream reads a watch, which has one event to a line.
type eventStream struct {
	lines *bufio.Reader
	close func()
}

type apiEvent struct {
	kind     watch.EventType
	version  uint64
	record   *record.Record
	endsList bool
}

// next returns io.EOF only if the apiserver ended the watch in good order.
func (s *eventStream) next() (e apiEvent, err error) {
	line, err := s.line()
	if err != nil {
		return e, err
	}
	if !gjson.ValidBytes(line) {
		return e, protocol.Unsupported.Because("the watch does not have one JSON event to a line")
	}
	object := gjson.GetBytes(line, "object")
	switch e.kind = watch.EventType(gjson.GetBytes(line, "type").Str); e.kind {
	case watch.Bookmark:
		e.endsList = object.Get("metadata.annotations." + gjson.Escape(metav1.InitialEventsAnnotationKey)).Bool()
		e.version, err = record.ParseVersion(object.Get("metadata.resourceVersion").Str)
		return e, unsupportedIf(err)
	case watch.Added, watch.Modified, watch.Deleted:
		if e.record, err = parseObject([]byte(object.Raw)); err == nil {
			e.version = e.record.Version
		}
		return e, err
	default:
		return e, errors.New(object.Get("message").Str)
	}
}

// line is valid until the next call.
func (s *eventStream) line() ([]byte, error) {
	line, err := s.lines.ReadSlice('\n')
	if errors.Is(err, bufio.ErrBufferFull) {
		line = bytes.Clone(line)
	}
	for errors.Is(err, bufio.ErrBufferFull) {
		if len(line) > protocol.MaxDownstream {
			return nil, unsupportedIf(fmt.Errorf("an event is %w", protocol.ErrTooLarge))
		}
		var more []byte
		more, err = s.lines.ReadSlice('\n')
		line = append(line, more...)
	}
	if errors.Is(err, io.EOF) && len(line) > 0 {
		err = io.ErrUnexpectedEOF
	}
	return line, err
}
