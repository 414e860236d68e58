package offline

import (
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

var began = time.Date(2030, time.January, 1, 0, 0, 0, 0, time.UTC)

func outageAfter(elapsed, grace time.Duration) Outage {
	return Outage{Reached: began, Began: began, Now: began.Add(elapsed), Grace: grace}
}

func TestGraceLimitsEveryTokenAndRevivesNone(t *testing.T) {
	const day = 24 * time.Hour
	for name, c := range map[string]struct {
		outage  Outage
		expires time.Time
		want    bool
	}{
		"not yet expired, with no grace":       {outageAfter(time.Minute, 0), began.Add(time.Hour), true},
		"expired in the outage, with no grace": {outageAfter(2*time.Hour, 0), began.Add(time.Hour), false},
		"expired in the outage":                {outageAfter(day, day), began.Add(time.Hour), true},
		"expired, and past the grace":          {outageAfter(day+2*time.Hour, day), began.Add(time.Hour), false},
		"within the leeway when it began":      {outageAfter(time.Hour, day), began.Add(-59 * time.Second), true},
		"dead before it began":                 {outageAfter(time.Hour, day), began.Add(-61 * time.Second), false},
		"no expiry":                            {outageAfter(day-time.Second, day), time.Time{}, true},
		"no expiry, past the grace":            {outageAfter(day, day), time.Time{}, false},
		"no expiry, with no grace":             {outageAfter(0, 0), time.Time{}, false},
	} {
		if got := c.outage.Keeps(c.expires); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestUnseenTokenNeedsEveryFact(t *testing.T) {
	outage := outageAfter(time.Hour, 24*time.Hour)
	good := UnseenToken{Signed: true, ForAPIServer: true, ForPodHere: true, Expires: began.Add(time.Minute)}
	if !outage.Admits(good) {
		t.Error("a running pod's next token is refused")
	}
	for name, spoil := range map[string]func(*UnseenToken){
		"forged":               func(u *UnseenToken) { u.Signed = false },
		"for another audience": func(u *UnseenToken) { u.ForAPIServer = false },
		"for no pod here":      func(u *UnseenToken) { u.ForPodHere = false },
		"of a pod that went":   func(u *UnseenToken) { u.PodGone = true },
		"without an expiry":    func(u *UnseenToken) { u.Expires = time.Time{} },
		"long dead":            func(u *UnseenToken) { u.Expires = began.Add(-time.Hour) },
	} {
		token := good
		spoil(&token)
		if outage.Admits(token) {
			t.Errorf("a token %s is admitted", name)
		}
	}
}

func TestRightsAreLentWithinAnAccountUnlessAPodIsSingledOut(t *testing.T) {
	pod, sibling, singled := Holder{"a", "1", false}, Holder{"a", "2", false}, Holder{"a", "3", true}
	for _, c := range []struct {
		lender, borrower Holder
		want             bool
	}{
		{pod, pod, true}, {pod, sibling, true}, {singled, singled, true},
		{singled, pod, false}, {pod, singled, false}, {pod, Holder{"b", "1", false}, false},
	} {
		if got := Lends(c.lender, c.borrower); got != c.want {
			t.Errorf("%v to %v: got %v", c.lender, c.borrower, got)
		}
	}
}

func TestOnlyAListReachesInsideItsScope(t *testing.T) {
	secrets := func(namespace, labels, fields string) *selector.Selector {
		scope, err := selector.Parse(protocol.Scope{Version: "v1", Resource: "secrets", Namespace: namespace, Labels: labels, Fields: fields})
		if err != nil {
			t.Fatal(err)
		}
		return scope
	}
	all, shop, one, labelled := secrets("", "", ""), secrets("shop", "", ""), secrets("shop", "", "metadata.name=one"), secrets("shop", "a=b", "")
	for _, c := range []struct {
		has   string
		in    *selector.Selector
		verb  string
		scope *selector.Selector
		want  bool
	}{
		{"list", all, "get", one, true}, {"list", shop, "watch", labelled, true}, {"get", one, "get", one, true}, {"watch", shop, "watch", shop, true},
		{"get,watch", all, "get", one, false}, {"watch", all, "watch", shop, false}, {"watch", shop, "list", shop, false}, {"get", one, "watch", one, false},
		{"list", labelled, "get", one, false}, {"list", shop, "list", all, false}, {"list", shop, "list", secrets("", "", "metadata.namespace=shop"), false},
	} {
		if got := (Right{Scope: c.in, Verbs: strings.Split(c.has, ",")}).Allows(c.verb, c.scope); got != c.want {
			t.Errorf("with %s in %s, %s of %s: got %v", c.has, c.in, c.verb, c.scope, got)
		}
	}
	if !(Right{Scope: labelled, Verbs: []string{"list"}}).MayShow(one) || (Right{Scope: labelled, Verbs: []string{"watch"}}).MayShow(one) {
		t.Error("a get must be tried against a list with a selector, and against nothing else")
	}
	inherited := Right{Scope: shop, Verbs: []string{"get"}, Inherited: true}
	if !inherited.Allows("get", one) || inherited.Allows("watch", one) {
		t.Error("an earlier release's right must serve what it served, and no more")
	}
}
