package differential

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"
)

func TestCheckersCatchEachKindOfViolation(t *testing.T) {
	mine, also, theirs := Object{"red", "a"}, Object{"red", "b"}, Object{"blue", "a"}
	readable := func(o Object) bool { return o == mine || o == also }
	ok := func(objects ...Object) Result { return Result{Code: http.StatusOK, Objects: objects} }
	forbidden, absent := Result{Code: http.StatusForbidden}, Result{Code: http.StatusNotFound}
	for name, c := range map[string]struct {
		edge, apiserver Result
		want            string
	}{
		"the same objects":                  {ok(mine, also), ok(mine, also), ""},
		"the same refusal":                  {forbidden, forbidden, ""},
		"readable by another request":       {ok(mine), forbidden, ""},
		"the same name in another place":    {ok(theirs), forbidden, "leak"},
		"one unreadable among the readable": {ok(mine, theirs), ok(mine), "leak"},
		"a leak before an error":            {Result{Code: http.StatusForbidden, Objects: []Object{theirs}}, forbidden, "leak"},
		"an allowed read refused":           {forbidden, ok(mine), "refusal"},
		"an absent name refused":            {forbidden, absent, "refusal"},
		"unavailable while linked":          {Result{Code: http.StatusServiceUnavailable}, ok(), "refusal"},
		"an object missing":                 {ok(mine), ok(mine, also), "difference"},
		"an object too many":                {ok(mine, also), ok(mine), "difference"},
		"an empty list not found":           {absent, ok(), "difference"},
		"a broken connection":               {Result{}, forbidden, "no answer"},
	} {
		err := errors.Join(NoLeak(c.edge, readable), SameIfAllowed(c.edge, c.apiserver), Answered(c.edge))
		var got string
		if err != nil {
			got, _, _ = strings.Cut(err.Error(), ":")
		}
		if got != c.want {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}

func TestObjectsAreFoundInEveryFormOfAnswer(t *testing.T) {
	const a, b = `{"metadata":{"namespace":"red","name":"a"}}`, `{"metadata":{"name":"b c"}}`
	both := []Object{{"", "b c"}, {"red", "a"}}
	for name, c := range map[string]struct {
		got, want Result
	}{
		"object": {parseBody(200, []byte(a)), Result{Code: 200, Objects: both[1:]}},
		"list":   {parseBody(200, []byte(`{"items":[`+a+`,`+b+`]}`)), Result{Code: 200, Objects: both}},
		"empty":  {parseBody(200, []byte(`{"items":[]}`)), Result{Code: 200}},
		"table":  {parseBody(200, []byte(`{"kind":"Table","rows":[{"object":`+a+`},{"object":`+b+`}]}`)), Result{Code: 200, Objects: both}},
		"status": {parseBody(403, []byte(`{"kind":"Status","message":"no"}`)), Result{Code: 403, Message: "no"}},
		"watch": {
			parseEvents(strings.NewReader(`{"type":"ADDED","object":` + a + "}\n" + `{"type":"ADDED","object":` + b + "}\n" + `{"type":"BOOKMARK","object":{}}` + "\n")),
			Result{Code: 200, Objects: both},
		},
		"failed watch": {
			parseEvents(strings.NewReader(`{"type":"ADDED","object":` + a + "}\n" + `{"type":"ERROR","object":{"code":410,"message":"gone"}}` + "\n")),
			Result{Code: 410, Message: "gone", Objects: both[1:]},
		},
	} {
		if c.got.Code != c.want.Code || c.got.Message != c.want.Message || !slices.Equal(c.got.Objects, c.want.Objects) {
			t.Errorf("%s: got %s, want %s", name, c.got, c.want)
		}
	}
}
