package selector

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/labels"
	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/pkg/protocol"
)

var pods = &protocol.Resource{Namespaced: true, Fields: []protocol.Field{{Name: NamespaceField}, {Name: NodeField}}}

// parse reads "namespace|labels|fields".
func parse(t rapid.TB, text string) *Selector {
	parts := strings.Split(text, "|")
	s, err := Parse(protocol.Scope{Version: "v1", Resource: "pods", Namespace: parts[0], Labels: parts[1], Fields: parts[2]})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestContainsFindsWhatLiesInside(t *testing.T) {
	for _, c := range [][2]string{
		{"||", "a|x=1|spec.nodeName=n"}, {"a||", "||metadata.namespace=a"}, {"||metadata.namespace!=b", "a||"},
		{"|x in (1,2)|", "|x=1,y|"}, {"|x|", "|x in (1)|"}, {"|x!=1|", "|x=2|"}, {"|x!=1|", "|!x|"}, {"|x!=1|", "|x notin (1,2)|"}, {"|x>1|", "|x=5|"},
		{"||metadata.name!=a", "||metadata.name==b"}, {"||spec.nodeName=", "||spec.nodeName="},
	} {
		if outer, inner := parse(t, c[0]), parse(t, c[1]); !outer.Contains(inner) {
			t.Errorf("%s does not contain %s", outer, inner)
		}
	}
}

func draw(t *rapid.T) *Selector {
	some := func(t *rapid.T, terms ...string) string {
		return strings.Join(rapid.SliceOfN(rapid.SampledFrom(terms), 0, 2).Draw(t, "terms"), ",")
	}
	return parse(t, rapid.SampledFrom([]string{"", "a", "b"}).Draw(t, "namespace")+"|"+
		some(t, "x=1", "x=2", "x!=1", "x in (1,2)", "x notin (1,2)", "x", "!x", "x>1", "x<2", "y=")+"|"+
		some(t, "metadata.name=p", "metadata.name!=p", "metadata.name=", "metadata.namespace=a", "metadata.namespace!=a", "spec.nodeName=", "spec.nodeName!=", "spec.nodeName=n"))
}

func everyObject() (objects []*Object) {
	for i := range 8 {
		for _, set := range []labels.Set{nil, {"x": "1"}, {"x": "2"}, {"x": "3", "y": ""}} {
			objects = append(objects, &Object{Namespace: "ab"[i&1:][:1], Name: "pq"[i>>1&1:][:1], Node: "n"[i>>2:], Labels: set})
		}
	}
	return objects
}

func TestContainsAndOverlapsAreNeverWrong(t *testing.T) {
	objects := everyObject()
	rapid.Check(t, func(t *rapid.T) {
		for range 50 {
			outer, inner := draw(t), draw(t)
			inOuter, _ := outer.Bind(pods)
			inInner, _ := inner.Bind(pods)
			for _, o := range objects {
				if inInner.Matches(o) && (inOuter.Matches(o) && !outer.Overlaps(inner) || !inOuter.Matches(o) && outer.Contains(inner)) {
					t.Fatalf("%s and %s disagree on %+v", outer, inner, o)
				}
			}
			if again, err := Parse(outer.Scope()); err != nil || again.Scope() != outer.Scope() || !again.Contains(outer) {
				t.Fatalf("%s is not canonical, or not inside itself", outer)
			}
		}
	})
}

func TestScopeCannotSteerAPath(t *testing.T) {
	for _, scope := range []protocol.Scope{
		{Version: "v1", Resource: "pods/../secrets"}, {Version: "v1", Resource: "pods", Namespace: ".."}, {Version: "v1", Resource: "*"}, {Resource: "pods"},
	} {
		if s, err := Parse(scope); err == nil {
			t.Errorf("%+v is taken, as %s", scope, s)
		}
	}
}

func TestBeyondSelectsTheSameAmongTheOuterScopesObjects(t *testing.T) {
	objects := everyObject()
	rapid.Check(t, func(t *rapid.T) {
		for range 50 {
			outer, inner := draw(t), draw(t)
			inOuter, _ := outer.Bind(pods)
			inRest, _ := inner.Beyond(outer).Bind(pods)
			again, _ := Parse(inner.Scope())
			inInner, _ := again.Bind(pods)
			for _, o := range objects {
				if inOuter.Matches(o) && inRest.Matches(o) != inInner.Matches(o) {
					t.Fatalf("%s beyond %s is wrong on %+v", inner, outer, o)
				}
			}
			if rest := inner.Beyond(inner); len(rest.labels)+len(rest.fields) > 0 {
				t.Fatalf("%s has terms beyond itself", inner)
			}
		}
	})
}

func TestLongSelectorsAreComparedRightly(t *testing.T) {
	for _, c := range [][2]string{{"|%s|", "key%d=v"}, {"|%s|", "x!=v%d"}, {"||%s", "metadata.name!=n%d"}} {
		terms := make([]string, 8000)
		for i := range terms {
			terms[i] = fmt.Sprintf(c[1], i)
		}
		outer, inner := parse(t, fmt.Sprintf(c[0], strings.Join(terms[1:], ","))), parse(t, fmt.Sprintf(c[0], strings.Join(terms, ",")))
		if rest := inner.Beyond(outer); !outer.Contains(inner) || inner.Contains(outer) || len(rest.labels)+len(rest.fields) != 1 {
			t.Errorf("terms like %s are compared wrongly", c[1])
		}
	}
}

func TestScopeThatLeavesOutANameDoesNotOverlapIt(t *testing.T) {
	parse := func(fields string) *Selector {
		s, err := Parse(protocol.Scope{Version: "v1", Resource: "pods", Fields: fields})
		if err != nil {
			t.Fatal(err)
		}
		return s
	}
	for _, field := range []string{NameField, NamespaceField} {
		others, a, b := parse(field+"!=a"), parse(field+"=a"), parse(field+"=b")
		if others.Overlaps(a) || a.Overlaps(others) {
			t.Errorf("%s overlaps %s", others, a)
		}
		if !others.Overlaps(b) || !b.Overlaps(others) {
			t.Errorf("%s does not overlap %s", others, b)
		}
	}
}
