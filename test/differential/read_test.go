package differential

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

// read makes a request. A watch is read to the end of its initial events.
func read(ctx context.Context, server api.Client, r request) Result {
	ctx, cancel := context.WithTimeout(ctx, site.Patience)
	defer cancel()
	response, err := server.With("Accept", r.accept()).Open(ctx, http.MethodGet, r.uri(), "")
	if err != nil {
		return Result{Message: err.Error()}
	}
	defer response.Body.Close()
	if r.verb == watch && response.StatusCode == http.StatusOK {
		return parseEvents(response.Body)
	}
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return Result{Message: err.Error()}
	}
	return parseBody(response.StatusCode, body)
}

func parseBody(code int, body []byte) Result {
	document := gjson.ParseBytes(body)
	return Result{Code: code, Message: document.Get("message").Str, Objects: sorted(objectsIn(document))}
}

// parseEvents reads a watch up to its first bookmark, which follows the initial events, or to its end.
func parseEvents(stream io.Reader) Result {
	var objects []Object
	lines := bufio.NewReader(stream)
	for {
		line, err := lines.ReadBytes('\n')
		event := api.ParseEvent(line)
		switch {
		case event.Type == "BOOKMARK" || errors.Is(err, io.EOF) && len(line) == 0:
			return Result{Code: http.StatusOK, Objects: sorted(objects)}
		case err != nil:
			return Result{Message: err.Error(), Objects: sorted(objects)}
		case event.Type == "ERROR":
			return Result{Code: int(event.Get("code").Int()), Message: event.Get("message").Str, Objects: sorted(objects)}
		case event.Type == "ADDED":
			objects = append(objects, objectsIn(gjson.Parse(event.Object))...)
		default:
			// The cloud keeps its records in Secrets, and may change one while a watch is open.
			objects = union(objects, objectsIn(gjson.Parse(event.Object)))
		}
	}
}

// objectsIn finds the objects in a table, a list or a single object.
func objectsIn(document gjson.Result) []Object {
	var items []gjson.Result
	switch {
	case document.Get("kind").Str == "Table":
		items = document.Get("rows.#.object").Array()
	case document.Get("items").Exists():
		items = document.Get("items").Array()
	case document.Get("metadata.name").Exists():
		items = []gjson.Result{document}
	}
	var objects []Object
	for _, item := range items {
		objects = append(objects, Object{item.Get("metadata.namespace").Str, item.Get("metadata.name").Str})
	}
	return objects
}

func union(objects, more []Object) []Object {
	for _, o := range more {
		if !slices.Contains(objects, o) {
			objects = append(objects, o)
		}
	}
	return objects
}

func sorted(objects []Object) []Object {
	return slices.SortedFunc(slices.Values(objects), func(a, b Object) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
}
