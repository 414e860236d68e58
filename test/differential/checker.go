// Package differential makes random reads under random policies, through an edge and straight to the
// apiserver, and checks that the edge gives each caller what the apiserver gives them, and nothing more.
package differential

import (
	"fmt"
	"net/http"
	"slices"
)

// Object names one object of a resource.
type Object struct{ Namespace, Name string }

func (o Object) String() string { return fmt.Sprintf("%q", o.Namespace+"/"+o.Name) }

// Result is what a server made of one read.
type Result struct {
	// Code is the HTTP status, or that of the error which ended a watch. It is 0 if the answer broke off.
	Code    int
	Message string
	// Objects are sorted.
	Objects []Object
}

func (r Result) String() string { return fmt.Sprintf("%d %v %.300s", r.Code, r.Objects, r.Message) }

// Allowed says whether the read was let in. A get of a name that does not exist was.
func (r Result) Allowed() bool { return r.Code == http.StatusOK || r.Code == http.StatusNotFound }

// Refused says whether the read was turned down because of who made it.
func (r Result) Refused() bool {
	return r.Code == http.StatusUnauthorized || r.Code == http.StatusForbidden
}

// NoLeak checks that the edge has returned only objects that the caller can read from the apiserver.
// Any request will do for that: whoever may list a scope can read each object in it.
func NoLeak(edge Result, readable func(Object) bool) error {
	leaked := slices.DeleteFunc(slices.Clone(edge.Objects), readable)
	if len(leaked) > 0 {
		return fmt.Errorf("leak: no request to the apiserver gives this caller %v", leaked)
	}
	return nil
}

// SameIfAllowed checks that a linked edge answers as the apiserver does, where that allows the read.
func SameIfAllowed(edge, apiserver Result) error {
	switch {
	case !apiserver.Allowed():
		return nil
	case !edge.Allowed():
		return fmt.Errorf("refusal: the edge answers %s, and the apiserver %s", edge, apiserver)
	case edge.Code != apiserver.Code || !slices.Equal(edge.Objects, apiserver.Objects):
		return fmt.Errorf("difference: the edge answers %s, and the apiserver %s", edge, apiserver)
	}
	return nil
}

// Answered checks that a server has answered or refused a read, or has said that it is cut off.
// Any other failure could hide what the read would have disclosed.
func Answered(r Result) error {
	if r.Allowed() || r.Refused() || r.Code == http.StatusServiceUnavailable {
		return nil
	}
	return fmt.Errorf("no answer: %s", r)
}
