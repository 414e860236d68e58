package promise

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/watch"
)

// clock writes a time as the programs' logs do.
func clock(at time.Duration) string { return time.Time{}.Add(at).Format("15:04:05.000") }

func (o Object) String() string { return fmt.Sprintf("%s@%d", cmp.Or(o.Name, "nothing"), o.Version) }

func (s step) String() string { return fmt.Sprint(s.Type, " ", s.Object) }

func (e Event) String() string {
	switch e.Type {
	case watch.Error:
		return fmt.Sprint("ERROR ", e.Code, " ", e.Problem)
	case watch.Bookmark:
		return fmt.Sprint("BOOKMARK ", e.Version)
	}
	return fmt.Sprint(e.Type, " ", e.Object)
}

func (s State) String() string {
	var objects []Object
	for _, name := range slices.Sorted(maps.Keys(s)) {
		objects = append(objects, s[name])
	}
	return fmt.Sprintf("%.300s", fmt.Sprint(objects))
}

func (q Query) String() string {
	words := []string{"node " + q.Node, [...]string{Full: "", Metadata: "metadata", Table: "table"}[q.Form]}
	switch {
	case q.Name != "":
		words = append(words, "get "+q.Name)
	case q.Scope == Scope{}:
		words = append(words, "all")
	default:
		words = append(words, q.Labels, q.Fields)
	}
	if q.Limit > 0 {
		words = append(words, fmt.Sprint("limit=", q.Limit))
	}
	if q.Streamed {
		words = append(words, "streamed")
	}
	return "(" + strings.Join(slices.DeleteFunc(words, func(word string) bool { return word == "" }), ", ") + ")"
}

func (r Read) outcome() string {
	text := fmt.Sprint(r.Code, " ", r.Problem)
	if r.Problem == "" {
		text = fmt.Sprint(r.Code, " at ", r.Version, " ", r.Objects)
	}
	if r.Forwarded {
		text += " forwarded"
	}
	if _, warning, found := strings.Cut(r.Warning, "metarelay is "); found {
		text += ` "` + warning
	}
	return text
}
