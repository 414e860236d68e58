package source

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/internal/jsonlist"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// smallEvent is what a watch of the apiserver buffers.
const smallEvent = 16 << 10

// remoteEvent is an event from the apiserver. Its object is valid until the next.
type remoteEvent struct {
	kind    watch.EventType
	version uint64
	object  []byte
}

// ownRequest is a GET of a read's scope and form as JSON, by its caller.
func ownRequest(read *Read, query url.Values) *Request {
	maps.Copy(query, read.Scope.Query())
	request := *read.Request
	request.Header = maps.Clone(request.Header)
	switch read.Form {
	case WholeObjects:
		request.Header["Accept"] = []string{runtime.ContentTypeJSON}
	case Metadata:
		request.Header["Accept"] = []string{jsonlist.Metadata}
	case Table:
		if uri, err := url.ParseRequestURI(request.URI); err == nil && uri.Query().Get("includeObject") != "" {
			query.Set("includeObject", uri.Query().Get("includeObject"))
		}
	}
	request.URI = (&url.URL{Path: read.Scope.Path(), RawQuery: query.Encode()}).RequestURI()
	return &request
}

// events passes the apiserver's events after a version to each. It returns nil if the apiserver ends the watch.
func (u *Upstream) events(ctx context.Context, read *Read, from uint64, seconds int, each func(remoteEvent) error) error {
	request := ownRequest(read, url.Values{
		"watch": {"true"}, "allowWatchBookmarks": {"true"}, "resourceVersion": {strconv.FormatUint(from, 10)}, "timeoutSeconds": {strconv.Itoa(seconds)},
	})
	request.watch = true
	response, err := u.Send(ctx, request)
	if err != nil {
		return err
	}
	defer response.Close()
	if response.Status != http.StatusOK {
		return response.Failure()
	}
	return u.eventsIn(ctx, read.Caller, response.Body, each)
}

// Failure reads an answer that is no success, and that was asked for as JSON.
func (r *Response) Failure() error {
	body, _ := io.ReadAll(io.LimitReader(r.Body, smallEvent)) // the code says enough without it
	if seconds, _ := strconv.Atoi(http.Header(r.Header).Get("Retry-After")); seconds > 0 {
		return apierrors.NewTooManyRequests("the apiserver asks for a wait", seconds)
	}
	return remoteStatus(body, r.Status)
}

func (u *Upstream) eventsIn(ctx context.Context, caller string, stream io.Reader, each func(remoteEvent) error) error {
	for lines := bufio.NewReaderSize(stream, smallEvent); ; {
		err := u.withLine(ctx, caller, lines, func(line []byte) error {
			found := gjson.GetBytes(line, "object")
			e := remoteEvent{kind: watch.EventType(gjson.GetBytes(line, "type").Str), object: line[found.Index:][:len(found.Raw)]}
			if e.kind == watch.Error {
				return remoteStatus(e.object, http.StatusInternalServerError)
			}
			var err error
			if e.version, err = record.ParseVersion(found.Get("metadata.resourceVersion").Str); err != nil {
				return err
			}
			return each(e)
		})
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// withLine lets a long line wait, on the link, for its turn to take memory.
func (u *Upstream) withLine(ctx context.Context, caller string, lines *bufio.Reader, use func([]byte) error) error {
	line, err := lines.ReadSlice('\n')
	if errors.Is(err, bufio.ErrBufferFull) {
		release, err := u.large.Take(ctx, caller)
		if err != nil {
			return err
		}
		defer release()
		line = slices.Clone(line)
	}
	for errors.Is(err, bufio.ErrBufferFull) {
		if len(line) > protocol.MaxDownstream {
			return fmt.Errorf("an event is %w", protocol.ErrTooLarge)
		}
		var more []byte
		more, err = lines.ReadSlice('\n')
		line = append(line, more...)
	}
	if err != nil {
		return err
	}
	return use(line)
}

func remoteStatus(body []byte, code int) error {
	var s metav1.Status
	if json.Unmarshal(body, &s) != nil || s.Code == 0 {
		return fmt.Errorf("the apiserver answered %d", code)
	}
	return &apierrors.StatusError{ErrStatus: s}
}
