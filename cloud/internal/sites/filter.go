package sites

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"mime"
	"strings"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"
)

// Filter makes of the apiserver's answers what one node may see. It fails for whatever it cannot read.
type Filter struct {
	Topology *Topology
	Kind     Kind
	Node     string
	// Rows is what the caller wants in the rows of a table. The apiserver must have been asked for whole objects.
	Rows metav1.IncludeObjectPolicy
}

func unreadable(contentType string) error {
	return fmt.Errorf("metarelay-cloud cannot confine endpoints to a site in the format %q", contentType)
}

// Answer filters an object, a list, a table or a Status.
func (f *Filter) Answer(ctx context.Context, contentType string, answer []byte) ([]byte, error) {
	switch mediaType, _, _ := mime.ParseMediaType(contentType); mediaType {
	case runtime.ContentTypeJSON:
		return f.json(ctx, answer)
	case runtime.ContentTypeProtobuf:
		return f.protobuf(ctx, answer)
	case runtime.ContentTypeYAML:
		return f.yaml(ctx, answer)
	}
	return nil, unreadable(contentType)
}

// Events filters a watch. It reads an event only when the one before has been taken.
func (f *Filter) Events(ctx context.Context, contentType string, events io.Reader) (io.Reader, error) {
	switch mediaType, _, _ := mime.ParseMediaType(contentType); mediaType {
	case runtime.ContentTypeJSON:
		decoder := json.NewDecoder(events)
		return &eventReader{next: func() ([]byte, error) { return f.jsonEvent(ctx, decoder) }}, nil
	case runtime.ContentTypeProtobuf:
		return &eventReader{next: func() ([]byte, error) { return f.protobufEvent(ctx, events) }}, nil
	}
	return nil, unreadable(contentType)
}

type eventReader struct {
	next func() ([]byte, error)
	rest []byte
}

func (r *eventReader) Read(into []byte) (n int, err error) {
	if len(r.rest) == 0 {
		if r.rest, err = r.next(); err != nil {
			return 0, err
		}
	}
	n = copy(into, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

func (f *Filter) jsonEvent(ctx context.Context, from *json.Decoder) ([]byte, error) {
	var text json.RawMessage
	if err := from.Decode(&text); err != nil {
		return nil, err
	}
	event := objectOf(string(text))
	shown, err := f.json(ctx, []byte(event.get("object")))
	return []byte(event.with("object", string(bytes.TrimSpace(shown))).String() + "\n"), err
}

func (f *Filter) yaml(ctx context.Context, answer []byte) ([]byte, error) {
	text, err := yaml.YAMLToJSON(answer)
	if err != nil {
		return nil, err
	}
	if text, err = f.json(ctx, text); err != nil {
		return nil, err
	}
	return yaml.JSONToYAML(text)
}

func (f *Filter) json(ctx context.Context, answer []byte) ([]byte, error) {
	switch kind := gjson.GetBytes(answer, "kind").Str; {
	case !gjson.ValidBytes(answer):
		return nil, unreadable("broken JSON")
	case kind == "Status":
		return answer, nil
	case kind == "Table":
		return f.table(ctx, answer)
	case strings.HasSuffix(kind, "List"):
		return f.jsonList(ctx, answer)
	}
	shown, _, err := f.show(ctx, answer)
	return shown, err
}

func (f *Filter) jsonList(ctx context.Context, answer []byte) ([]byte, error) {
	list, changed := objectOf(string(answer)), false
	var items []string
	for _, item := range gjson.Parse(list.get("items")).Array() {
		shown, confined, err := f.show(ctx, []byte(item.Raw))
		if err != nil {
			return nil, err
		}
		items, changed = append(items, string(shown)), changed || confined
	}
	if !changed {
		return answer, nil
	}
	return []byte(list.with("items", arrayOf(items)).String() + "\n"), nil
}

func (f *Filter) show(ctx context.Context, object []byte) (shown []byte, confined bool, err error) {
	return f.Topology.Show(ctx, f.Kind, object, f.Node)
}
