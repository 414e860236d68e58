package clients

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"net/url"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/promise"
)

// stream is the response to a watch. Its Body is that of a failure.
type stream struct {
	api.Answer
	form promise.Form
	// lines is nil after a failure.
	lines  *bufio.Reader
	ctx    context.Context
	hangUp context.CancelFunc
}

func openStream(ctx context.Context, c api.Client, path string, values url.Values, form promise.Form) *stream {
	s := &stream{form: form}
	s.ctx, s.hangUp = context.WithCancel(ctx)
	if form == promise.Metadata {
		c = accepting(c, "PartialObjectMetadata")
	}
	values.Set("watch", "true")
	// No run lasts this long, so a watch that ends was ended.
	values.Set("timeoutSeconds", "1000000")
	response, err := c.Open(s.ctx, http.MethodGet, path+"?"+values.Encode(), "")
	if err != nil {
		s.Body = []byte(err.Error())
		return s
	}
	context.AfterFunc(s.ctx, func() { _ = response.Body.Close() })
	s.Code, s.Header = response.StatusCode, response.Header
	if s.OK() {
		s.lines = bufio.NewReader(response.Body)
	} else {
		s.Body, _ = io.ReadAll(response.Body) // the code says enough without it
	}
	return s
}

// next returns false at the end of the stream.
func (s *stream) next() (promise.Event, bool) {
	if s.lines == nil {
		return promise.Event{}, false
	}
	line, err := s.lines.ReadString('\n')
	if err != nil {
		return promise.Event{}, false
	}
	object := gjson.Get(line, "object")
	e := promise.Event{Bytes: len(line)}
	for _, known := range []watch.EventType{watch.Added, watch.Modified, watch.Deleted, watch.Bookmark} {
		if gjson.Get(line, "type").Str == string(known) {
			e.Type, e.Object = known, promise.ParseObject(object.Raw, s.form)
			return e, true
		}
	}
	e.Type, e.Code, e.Problem = watch.Error, int(object.Get("code").Int()), problem([]byte(object.Raw))
	return e, true
}

// more says whether another event came together with the last one.
func (s *stream) more() bool { return s.lines.Buffered() > 0 }
