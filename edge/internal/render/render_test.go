package render

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func BenchmarkRender(b *testing.B) {
	pods := make([]*record.Record, 2000)
	for i := range pods {
		var err error
		if pods[i], err = record.Parse(fmt.Appendf(nil,
			`{"kind":"Pod","apiVersion":"v1","metadata":{"name":"pod-%d","resourceVersion":"7","annotations":{"note":%q}}}`, i, strings.Repeat("x", 3000))); err != nil {
			b.Fatal(err)
		}
	}
	for name, mediaType := range map[string]string{"json": runtime.ContentTypeJSON, "protobuf": runtime.ContentTypeProtobuf} {
		format := &Format{mediaType: mediaType, gvr: schema.GroupVersionResource{Version: "v1", Resource: "pods"}, resource: &protocol.Resource{Kind: "Pod", ListKind: "PodList"}}
		for what, render := range map[string]func() (Pieces, error){
			"list":  func() (Pieces, error) { return format.List(pods, metav1.ListMeta{}) },
			"event": func() (Pieces, error) { return format.Event(watch.Modified, pods[0]) },
		} {
			b.Run(name+"/"+what, func(b *testing.B) {
				for b.ReportAllocs(); b.Loop(); {
					if _, err := render(); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
