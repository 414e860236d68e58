package source

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"sync"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/internal/jsonlist"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// maxParsedList bounds a forwarded list that the node has to hold whole.
const maxParsedList = 32 << 20

// Parsed is the router for whoever must see the whole objects of a built-in resource. Its answers have
// Objects or Events, also where the apiserver gave them. It has no pages, and no watch that begins with a state.
type Parsed struct{ Router *Router }

var parsedKinds = map[string]string{"configmaps": "ConfigMap", "endpoints": "Endpoints", "endpointslices": "EndpointSlice", "pods": "Pod", "services": "Service"}

// ResourceOf describes one of the resources that can be parsed, as far as it takes to render them.
func ResourceOf(scope *selector.Selector) *protocol.Resource {
	kind := parsedKinds[scope.GVR().Resource]
	return &protocol.Resource{Kind: kind, ListKind: kind + "List", Namespaced: true}
}

// asJSON returns the read with a request that says what its fields do.
func asJSON(read *Read, query url.Values) *Read {
	own := *read
	own.Form, own.Limit, own.Initial = WholeObjects, 0, false
	if !read.Latest {
		query.Set("resourceVersion", strconv.FormatUint(read.Version, 10))
	}
	own.Request = ownRequest(&own, query)
	own.Request.Upgrading = nil
	return &own
}

// Get implements Source.
func (p Parsed) Get(ctx context.Context, read *Read) (*Answer, error) {
	read = asJSON(read, url.Values{})
	read.Request.URI = (&url.URL{Path: path.Join(read.Scope.Path(), read.Scope.Exact(selector.NameField))}).RequestURI()
	answer, err := p.Router.Get(ctx, read)
	if err != nil || answer.Response == nil {
		return answer, err
	}
	defer answer.Close()
	if answer.Response.Status != http.StatusOK {
		return nil, answer.Response.Failure()
	}
	object, err := io.ReadAll(io.LimitReader(answer.Response.Body, protocol.MaxObject))
	if err != nil {
		return nil, err
	}
	return answerWith(read.Scope, &Objects{Single: true}, [][]byte{object}), nil
}

// List implements Source.
func (p Parsed) List(ctx context.Context, read *Read) (*Answer, error) {
	query := url.Values{}
	if read.Exact {
		query.Set("resourceVersionMatch", "Exact")
	}
	answer, err := p.Router.List(ctx, asJSON(read, query))
	if err != nil || answer.Response == nil {
		return answer, err
	}
	defer answer.Close()
	if answer.Response.Status != http.StatusOK {
		return nil, answer.Response.Failure()
	}
	// As an item of a list, a built-in kind lacks its type.
	typed := fmt.Appendf(nil, `{"kind":%q,"apiVersion":%q,`, ResourceOf(read.Scope).Kind, read.Scope.GVR().GroupVersion())
	var items [][]byte
	size := 0
	meta, err := jsonlist.Read(answer.Response.Body, protocol.MaxObject, func(item json.RawMessage) error {
		size += len(item)
		if size > maxParsedList {
			return fmt.Errorf("a list that the node must change, and cannot hold, is %w of %d bytes", protocol.ErrTooLarge, maxParsedList)
		}
		items = append(items, slices.Concat(typed, item[1:]))
		return nil
	})
	if err != nil {
		return nil, err
	}
	version, err := record.ParseVersion(meta.ResourceVersion)
	if err != nil {
		return nil, err
	}
	return answerWith(read.Scope, &Objects{Version: version}, items), nil
}

func answerWith(scope *selector.Selector, objects *Objects, items [][]byte) *Answer {
	for _, item := range items {
		objects.Count++
		objects.Bytes += int64(len(item))
	}
	objects.All = func(yield func(Item, error) bool) {
		for _, item := range items {
			if !yield(ItemOf(item), nil) {
				return
			}
		}
	}
	return &Answer{Resource: ResourceOf(scope), Confirmed: true, Objects: objects}
}

// Watch implements Source. The read must have a version.
func (p Parsed) Watch(ctx context.Context, read *Read) (*Answer, error) {
	answer, err := p.Router.Watch(ctx, asJSON(read, url.Values{"watch": {"true"}, "allowWatchBookmarks": {strconv.FormatBool(read.Bookmarks)}}))
	if err != nil || answer.Response == nil {
		return answer, err
	}
	if answer.Response.Status != http.StatusOK {
		defer answer.Close()
		return nil, answer.Response.Failure()
	}
	events := func(ctx context.Context, to Sink) error {
		defer context.AfterFunc(ctx, answer.Close)()
		return p.Router.Upstream.eventsIn(ctx, read.Caller, answer.Response.Body, func(e remoteEvent) error {
			event := Event{Type: e.kind, Version: e.version}
			if e.kind != watch.Bookmark {
				event.Item = ItemOf(e.object)
			}
			if err := to.Send(event); err != nil {
				return err
			}
			return to.Flush()
		})
	}
	answer.close = sync.OnceFunc(answer.close)
	return &Answer{Resource: ResourceOf(read.Scope), Confirmed: true, Events: events, close: answer.Close}, nil
}
