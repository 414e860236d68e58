package access

import (
	"errors"
	"maps"
	"slices"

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
	return may
}

func (p permissions) verbs() []string { return slices.Sorted(maps.Keys(p)) }

func (p permissions) from(who source) bool {
	return slices.Contains(slices.Collect(maps.Values(p)), who)
}

// after returns the permissions that follow from some answers. A verb without an answer stays as it was.
func (p permissions) after(all answers, scope *selector.Selector) permissions {
	next := maps.Clone(p)
	for verb, answer := range all {
		switch {
		case answer.allowed:
			next[verb] = answer.source
		case answer.err == nil:
			delete(next, verb)
		case answer.abstained && p[verb] == byRBAC:
			// RBAC was asked after all, and has taken back its own "yes".
			delete(next, verb)
		}
	}
	// No request is a get without a name, so that "yes" stands for the names only beside a list.
	if _, lists := next["list"]; !lists && nameless(scope) {
		delete(next, "get")
	}
	return next
}

// answers are decisions by verb.
type answers map[string]decision

// err says why some verb has no answer.
func (all answers) err() error {
	for _, verb := range readVerbs {
		if all[verb].err != nil {
			return all[verb].err
		}
	}
	return nil
}

var errAuthorizerFailed = errors.New("an authorizer of the apiserver cannot answer")
