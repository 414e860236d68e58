package e2e

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"

	apidiscoveryv2 "k8s.io/api/apidiscovery/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"

	"github.com/metarelay/metarelay/test/internal/api"
)

// volatile is what differs from one answer of the apiserver to its next.
var volatile = regexp.MustCompile(`current: \d+|"\d+[smh](\d+s)?"|"continue":"[^"]+"|"resourceVersion":"\d+"`)

// canonical decodes a body, and blanks the versions of lists and bookmarks and the ages in tables.
func canonical(answer api.Answer) string {
	var documents [][]byte
	switch kind := answer.Header.Get("Content-Type"); {
	case strings.HasPrefix(kind, asProtobuf):
		documents = protobufDocuments(answer.Body, strings.Contains(kind, "stream=watch"))
	case strings.HasPrefix(kind, asYAML):
		text, _ := yaml.YAMLToJSON(answer.Body) // what does not decode differs
		documents = append(documents, text)
	case strings.HasPrefix(kind, asJSON):
		for decoder := json.NewDecoder(bytes.NewReader(answer.Body)); decoder.More(); {
			var document json.RawMessage
			if decoder.Decode(&document) != nil {
				return "not JSON: " + string(answer.Body)
			}
			documents = append(documents, document)
		}
	default:
		return string(answer.Body)
	}
	var all []string
	for _, document := range documents {
		whole := api.Answer{Body: sortKeys(document)}
		text, kind := string(whole.Body), whole.Get("kind").Str
		// When a periodic bookmark comes is the server's choice.
		if whole.Get("type").Str == "BOOKMARK" && !strings.Contains(text, metav1.InitialEventsAnnotationKey) {
			continue
		}
		blank := func(part string) {
			if part != "" {
				text = strings.Replace(text, part, volatile.ReplaceAllStringFunc(part, func(found string) string { return found[:1] }), 1)
			}
		}
		switch {
		case kind == "Status" || whole.Get("type").Str == "BOOKMARK" || whole.Get("type").Str == "ERROR" || kind == "Table" || whole.Get("object.kind").Str == "Table":
			blank(text)
		case whole.Get("items").Exists():
			blank(`"metadata":` + whole.Get("metadata").Raw)
		}
		all = append(all, text)
	}
	return strings.Join(sortInitialEvents(all), "\n")
}

func sortKeys(document []byte) []byte {
	var decoded any
	decoder := json.NewDecoder(bytes.NewReader(document))
	if decoder.UseNumber(); decoder.Decode(&decoded) != nil {
		return document
	}
	sorted, _ := json.Marshal(decoded) //nolint:errchkjson // it was decoded
	return sorted
}

// sortInitialEvents orders the leading ADDED events, which an apiserver sends in any order.
func sortInitialEvents(documents []string) []string {
	n := 0
	for n < len(documents) && strings.HasSuffix(documents[n], `"type":"ADDED"}`) {
		n++
	}
	slices.Sort(documents[:n])
	return documents
}

var protobufScheme = sync.OnceValue(func() *runtime.Scheme {
	known := runtime.NewScheme()
	for _, add := range []func(*runtime.Scheme) error{scheme.AddToScheme, metav1.AddMetaToScheme, apidiscoveryv2.AddToScheme} {
		utilruntime.Must(add(known))
	}
	return known
})

func protobufDocuments(body []byte, stream bool) (documents [][]byte) {
	decode := func(data []byte) []byte {
		var unknown runtime.Unknown
		_ = unknown.Unmarshal(data[min(4, len(data)):]) // what does not decode differs
		object, err := protobufScheme().New(schema.FromAPIVersionAndKind(cmp.Or(unknown.APIVersion, "v1"), unknown.Kind))
		if err == nil {
			err = object.(interface{ Unmarshal([]byte) error }).Unmarshal(unknown.Raw) //nolint:forcetypeassert // every kind has it
		}
		if err != nil {
			return fmt.Appendf(nil, "%q", data)
		}
		object.GetObjectKind().SetGroupVersionKind(unknown.GroupVersionKind())
		text, _ := json.Marshal(object) //nolint:errchkjson // it was decoded
		return text
	}
	if !stream {
		return [][]byte{decode(body)}
	}
	frames, buffer := protobuf.LengthDelimitedFramer.NewFrameReader(io.NopCloser(bytes.NewReader(body))), make([]byte, 1<<20)
	for n, err := frames.Read(buffer); err == nil; n, err = frames.Read(buffer) {
		var event metav1.WatchEvent
		_ = event.Unmarshal(buffer[:n]) // what does not decode differs
		documents = append(documents, fmt.Appendf(nil, `{"type":%q,"object":%s}`, event.Type, decode(event.Object.Raw)))
	}
	return documents
}

// difference is nil if two answers are the same in status, content type and decoded body.
func difference(got, want api.Answer) error {
	// For a group that does not exist the apiserver has a line of text, and the node a Status.
	if got.Code == http.StatusNotFound && want.Code == http.StatusNotFound && !strings.HasPrefix(want.Header.Get("Content-Type"), "application/") {
		return nil
	}
	a, b := canonical(got), canonical(want)
	if got.Code == want.Code && got.Header.Get("Content-Type") == want.Header.Get("Content-Type") && a == b {
		return nil
	}
	at := 0
	for at < min(len(a), len(b)) && a[at] == b[at] {
		at++
	}
	at = max(at-60, 0)
	return fmt.Errorf("\n got %d %s …%.350s\nwant %d %s …%.350s", got.Code, got.Header.Get("Content-Type"), a[at:], want.Code, want.Header.Get("Content-Type"), b[at:])
}
