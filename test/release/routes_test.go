//go:build release

package release

import (
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/test/internal/api"
)

var (
	// pathLiteral matches a path in a Go string, alone or as a pattern of http.ServeMux.
	pathLiteral = regexp.MustCompile(`"(?:[A-Z]+ )?(/[a-z][\w/-]*)["{]`)
	healthCheck = regexp.MustCompile(`(?m)^\[[+-]\](\S+)`)
)

// possibleRoutes returns every path that a version's programs spell out. A running one tells which are routes.
func possibleRoutes(t *testing.T, b build) []string {
	paths := sets.New[string]()
	for _, top := range []string{"cloud", "edge", "internal"} {
		must(t, filepath.WalkDir(filepath.Join(b.source, top), func(file string, _ fs.DirEntry, err error) error {
			if strings.HasSuffix(file, ".go") && !strings.HasSuffix(file, "_test.go") {
				for _, match := range pathLiteral.FindAllStringSubmatch(readFile(t, file), -1) {
					paths.Insert(match[1])
				}
			}
			return err
		}))
	}
	return sets.List(paths)
}

// routeFacts says which paths an admin port serves, with their media types, health checks and JSON keys.
func routeFacts(t *testing.T, admin api.Client, paths []string) facts {
	found := facts{}
	for _, path := range paths {
		// The body is a log level, which is all that an admin port takes.
		for method, body := range map[string]string{http.MethodGet: "", http.MethodPut: "0", http.MethodPost: "0"} {
			answer := admin.Do(t.Context(), method, path+"?verbose", body)
			if !answer.OK() {
				continue
			}
			route := method + " " + path
			mediaType, _, _ := strings.Cut(answer.Header.Get("Content-Type"), ";")
			found.Insert(fmt.Sprintf("%s answers %d with %s", route, answer.Code, mediaType))
			for _, check := range healthCheck.FindAllSubmatch(answer.Body, -1) {
				found.Insert(fmt.Sprintf("%s has the check %s", route, check[1]))
			}
			if mediaType == "application/json" {
				found = found.Union(jsonFacts(route+" ", gjson.ParseBytes(answer.Body)))
			}
		}
	}
	return found
}

// jsonFacts has the type at each path in a document.
func jsonFacts(path string, value gjson.Result) facts {
	found := facts{}
	switch {
	case value.IsObject():
		for key, member := range value.Map() {
			found = found.Union(jsonFacts(path+"."+key, member))
		}
	case value.IsArray():
		for _, item := range value.Array() {
			found = found.Union(jsonFacts(path+"[]", item))
		}
	case value.IsBool():
		found.Insert(path + " is a Boolean")
	default:
		found.Insert(path + " is a " + value.Type.String())
	}
	return found
}

func TestRouteCheckFindsWhatIsRemovedOrChanged(t *testing.T) {
	t.Parallel()
	paths := possibleRoutes(t, released[0])
	serve := func(pages map[string]string) facts {
		mux := http.NewServeMux()
		for pattern, page := range pages {
			mux.HandleFunc(pattern, func(w http.ResponseWriter, _ *http.Request) {
				if strings.HasPrefix(page, "{") {
					w.Header().Set("Content-Type", "application/json")
				}
				fmt.Fprint(w, page)
			})
		}
		server := httptest.NewServer(mux)
		defer server.Close()
		return routeFacts(t, api.New(server.URL, ""), paths)
	}
	before := serve(map[string]string{
		"GET /healthz": "[+]ping ok\n[+]store ok\n", "PUT /logging": "0", "GET /debug/pprof/": "heap",
		"GET /status": `{"link":{"up":true},"views":[{"bytes":1,"scope":"a"}]}`,
	})
	after := serve(map[string]string{
		"GET /healthz": "[+]ping ok\n[+]disk ok\n", "POST /logging": "0",
		"GET /status": `{"link":{"up":false},"views":[{"bytes":"1Ki","path":"a"}]}`,
	})
	expectLost(t, before, after, "GET /healthz has the check store", "PUT /logging answers 200 with text/plain", "GET /debug/pprof/ answers 200 with text/plain",
		"GET /status .views[].bytes is a Number", "GET /status .views[].scope is a String")
}
