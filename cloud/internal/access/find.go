package access

import (
	"context"
	"errors"
	"slices"

	"github.com/metarelay/metarelay/pkg/selector"
)

// finding is where a user may do what was asked.
type finding struct {
	// scope is nil if the user may not, and reason is then the authorizer's word.
	scope  *selector.Selector
	reason string
	// answers has the other verbs too, so that the node need not ask again when a watch follows a list.
	answers answers
}

// find prefers a wide scope, as that serves many requests on many nodes. But an authorizer may say
// yes to a wide question and no to a narrow one. Only who may list the wide scope can read all of it anyway.
func (d *decisions) find(ctx context.Context, u user, verb string, asked *selector.Selector) (finding, error) {
	for _, wide := range widerThan(asked) {
		list := d.decide(ctx, u, "list", wide)
		if list.err != nil && !errors.Is(list.err, errAuthorizerFailed) {
			return finding{}, list.err
		}
		if !list.allowed {
			continue
		}
		if all := d.decideAll(ctx, u, readVerbs, wide); all["list"].allowed && all[verb].allowed {
			return finding{scope: wide, answers: all}, nil
		}
	}
	exact := d.decide(ctx, u, verb, asked)
	if !exact.allowed {
		return finding{reason: exact.reason}, exact.err
	}
	all := d.decideAll(ctx, u, readVerbs, asked)
	all[verb] = exact
	return finding{scope: asked, answers: all}, nil
}

// widerThan lists the scopes around one, widest first.
func widerThan(asked *selector.Selector) []*selector.Selector {
	scopes := []*selector.Selector{asked.Widen(false), asked.Widen(true), asked.Unfiltered(), asked}
	scopes = slices.CompactFunc(scopes, func(a, b *selector.Selector) bool { return a.Scope() == b.Scope() })
	return scopes[:len(scopes)-1]
}

func unfiltered(scope *selector.Selector) bool { return scope.Scope() == scope.Unfiltered().Scope() }

func nameless(scope *selector.Selector) bool { return scope.Exact(selector.NameField) == "" }
