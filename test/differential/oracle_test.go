package differential

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/fields"

	"github.com/metarelay/metarelay/test/internal/api"
)

// oracle is the apiserver as one caller sees it in one round. The policy is fixed, so it asks each question once.
type oracle struct {
	apiserver api.Client
	answers   map[string]Result
	// failure is set once the apiserver has neither allowed nor refused a read.
	failure error
}

func newOracle(apiserver api.Client) *oracle {
	return &oracle{apiserver: apiserver, answers: map[string]Result{}}
}

func (o *oracle) ask(ctx context.Context, r request) Result {
	if answer, known := o.answers[r.String()]; known {
		return answer
	}
	answer := read(ctx, o.apiserver, r)
	if !answer.Allowed() && !answer.Refused() {
		o.failure = fmt.Errorf("no verdict: the apiserver answers %s with %s", r, answer)
	}
	o.answers[r.String()] = answer
	return answer
}

// readable says whether any request gets the caller an object.
func (o *oracle) readable(ctx context.Context, of resource, object Object) bool {
	return slices.ContainsFunc(waysToRead(of, object), func(r request) bool {
		return slices.Contains(o.ask(ctx, r).Objects, object)
	})
}

// waysToRead has a request for each verb, namespace and name under which an authorizer may be asked for an object.
// No policy here looks at selectors, except for the name that the apiserver takes from one.
func waysToRead(of resource, object Object) []request {
	var ways []request
	byName := fields.OneTermEqualSelector("metadata.name", object.Name).String()
	for _, verb := range []string{list, watch} {
		for _, selector := range []string{"", byName} {
			for _, namespace := range slices.Compact([]string{"", object.Namespace}) {
				ways = append(ways, request{resource: of, verb: verb, namespace: namespace, fields: selector})
			}
		}
	}
	// A Namespace that is named in the path counts as lying inside itself, so this watch is not one of the above.
	return append(ways,
		request{resource: of, verb: get, namespace: object.Namespace, name: object.Name},
		request{resource: of, verb: watch, namespace: object.Namespace, name: object.Name, legacy: true})
}
