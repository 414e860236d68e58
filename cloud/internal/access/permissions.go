package access

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/metarelay/metarelay/pkg/selector"
)

var readVerbs = []string{"get", "list", "watch"}

// source is who allowed a verb.
type source int

const (
	// byOther is any authorizer but RBAC. Its "yes" may end without a sign.
	byOther source = iota
	byRBAC
)

// permissions are the verbs that a user has in a scope. They are never changed in place.
type permissions map[string]source

func permissionsOf(verbs []string) permissions {
	may := permissions{}
	for _, verb := range verbs {
		may[verb] = byOther
	}
	return may.shared()
}

// sharedPermissions has each that has been seen, by its spelling. Three verbs make 27.
var sharedPermissions sync.Map

func (p permissions) shared() permissions {
	known, _ := sharedPermissions.LoadOrStore(fmt.Sprint(p), p)
	same, _ := known.(permissions)
	return same
}

func (p permissions) verbs() []string { return slices.Sorted(maps.Keys(p)) }

func (p permissions) from(who source) bool {
	for _, given := range p {
		if given == who {
			return true
		}
	}
	return false
}

func (p permissions) verbsFrom(who source) []string {
	return slices.DeleteFunc(p.verbs(), func(verb string) bool { return p[verb] != who })
}

// after returns the permissions that follow from some answers. A verb without an answer stays as it was.
func (p permissions) after(all answers, scope *selector.Selector) permissions {
	next := maps.Clone(p)
	for verb, answer := range all.given(p.verbsFrom(byRBAC)) {
		switch {
		case answer.allowed:
			next[verb] = answer.source
		case answer.err == nil:
			delete(next, verb)
		}
	}
	// No request is a get without a name, so that "yes" stands for the names only beside a list.
	if _, lists := next["list"]; !lists && nameless(scope) {
		delete(next, "get")
	}
	return next.shared()
}

// answers are decisions by verb.
type answers map[string]decision

// given makes a "no" of a failure that left RBAC its say, for the verbs that were RBAC's: it has taken back its own "yes".
func (all answers) given(fromRBAC []string) answers {
	settled := maps.Clone(all)
	for _, verb := range fromRBAC {
		if all[verb].abstained {
			settled[verb] = decision{}
		}
	}
	return settled
}

// possible returns the verbs that have not been refused, and why any of them has no answer. A "yes" to get may count only beside such a one.
func (all answers) possible() (verbs []string, why error) {
	for verb, answer := range all {
		if answer.allowed || answer.err != nil {
			verbs, why = append(verbs, verb), cmp.Or(why, answer.err)
		}
	}
	return verbs, why
}

var errAuthorizerFailed = errors.New("an authorizer of the apiserver cannot answer")
