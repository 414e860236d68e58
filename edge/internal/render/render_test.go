package render

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// gathered is an Out that keeps the pieces.
type gathered struct{ Pieces }

func (g *gathered) Add(pieces Pieces) error {
	g.Pieces = append(g.Pieces, pieces...)
	return nil
}

func (g *gathered) AddMade(_ int64, made func() (Pieces, error)) error {
	pieces, err := made()
	g.Pieces = append(g.Pieces, pieces...)
	return err
}

func (g *gathered) Work(_ int64, work func() error) error { return work() }

func podFormat(mediaType string) Format {
	return Format{mediaType: mediaType, gvr: schema.GroupVersionResource{Version: "v1", Resource: "pods"}, resource: &protocol.Resource{Kind: "Pod", ListKind: "PodList"}}
}

func pod(number int, note string) literal {
	quoted, _ := json.Marshal(note)
	return fmt.Appendf(nil, `{"kind":"Pod","apiVersion":"v1","metadata":{"name":"pod-%d","resourceVersion":"7","annotations":{"note":%s}},"spec":{"containers":[{}]}}`, number, quoted)
}

func listOf(objects []Object) List {
	return List{Meta: metav1.ListMeta{ResourceVersion: "9"}, Empty: len(objects) == 0, Each: func(visit func(Object) error) error {
		for _, o := range objects {
			if err := visit(o); err != nil {
				return err
			}
		}
		return nil
	}}
}

func TestStreamedListEqualsTheWholeListRenderedAtOnce(t *testing.T) {
	words := rapid.SliceOfN(rapid.SampledFrom([]string{"word ", strings.Repeat("long ", 20), "\n", "\n\n", "  ", "- ", ": ", `"`, "é<", "null"}), 0, 6)
	rapid.Check(t, func(t *rapid.T) {
		var objects []Object
		for i, note := range rapid.SliceOfN(words, 0, 3).Draw(t, "notes") {
			objects = append(objects, pod(i, strings.Join(note, "")))
		}
		list, compact := listOf(objects), podFormat(runtime.ContentTypeJSON)
		list.Meta.Continue = rapid.SampledFrom([]string{"", "token"}).Draw(t, "continue")
		compact.as, compact.asVersion = rapid.SampledFrom([]string{"", asTable, asPartialList}).Draw(t, "as"), "v1"
		compact.includeObject = rapid.SampledFrom([]metav1.IncludeObjectPolicy{"", metav1.IncludeNone, metav1.IncludeObject}).Draw(t, "include")
		compact.resource.Custom = rapid.Bool().Draw(t, "custom")
		write := func(f Format) string {
			var out gathered
			if err := f.WriteList(&out, list); err != nil {
				t.Fatal(err)
			}
			return string(out.join())
		}
		whole, pretty, yaml := strings.TrimSpace(write(compact)), compact, compact
		if got := strings.Count(whole, `"pod-`); got < len(objects) {
			t.Fatalf("%s lacks objects", whole)
		}
		pretty.pretty, yaml.mediaType = true, runtime.ContentTypeYAML
		for _, f := range []Format{pretty, yaml} {
			want, err := f.Text(Pieces{[]byte(whole)})
			if got := write(f); err != nil || got != string(want.join()) {
				t.Fatalf("got\n%s\nwant (%v)\n%s", got, err, want.join())
			}
		}
	})
}

// cached keeps its protobuf, as an object in a view does.
type cached struct {
	literal
	encoded []byte
}

func (c *cached) Protobuf(encode func([]byte) ([]byte, error)) (_ []byte, err error) {
	if c.encoded == nil {
		c.encoded, err = encode(c.literal)
	}
	return c.encoded, err
}

func BenchmarkRender(b *testing.B) {
	pods := make([]Object, 2000)
	for i := range pods {
		pods[i] = &cached{literal: pod(i, strings.Repeat("x", 3000))}
	}
	for name, mediaType := range map[string]string{"json": runtime.ContentTypeJSON, "protobuf": runtime.ContentTypeProtobuf} {
		format := podFormat(mediaType)
		for what, render := range map[string]func(Out) error{
			"list":  func(out Out) error { return format.WriteList(out, listOf(pods)) },
			"event": func(out Out) error { return format.WriteEvent(out, watch.Modified, pods[0]) },
		} {
			b.Run(name+"/"+what, func(b *testing.B) {
				var out gathered
				for b.ReportAllocs(); b.Loop(); {
					out.Pieces = out.Pieces[:0]
					if err := render(&out); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
