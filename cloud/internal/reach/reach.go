// Package reach says which namespaces and resources the operator lets the cloud relay.
package reach

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// Limits is --namespaces, --resources and --relay-aggregated-groups. The zero value allows all but aggregated APIs.
type Limits struct {
	namespaces []string
	resources  []string
	aggregated []string
}

// Parse names every mistake at once. A resource is written as kubectl writes it
// in full, such as pods or deployments.apps, or as *.GROUP.
func Parse(namespaces, resources, aggregated []string) (l Limits, err error) {
	for _, namespace := range namespaces {
		if namespace = strings.TrimSpace(namespace); len(validation.IsDNS1123Label(namespace)) > 0 {
			err = errors.Join(err, fmt.Errorf("--namespaces: %q is no namespace name", namespace))
		}
		l.namespaces = append(l.namespaces, namespace)
	}
	for _, resource := range resources {
		if resource = strings.TrimSpace(resource); len(validation.IsDNS1123Subdomain(strings.TrimPrefix(resource, "*."))) > 0 {
			err = errors.Join(err, fmt.Errorf("--resources: %q is not a lower-case plural with its group, such as pods, deployments.apps or *.example.com", resource))
		}
		l.resources = append(l.resources, resource)
	}
	for _, group := range aggregated {
		if group = strings.TrimSpace(group); len(validation.IsDNS1123Subdomain(group)) > 0 {
			err = errors.Join(err, fmt.Errorf("--relay-aggregated-groups: %q is no API group, such as example.com", group))
		}
		l.aggregated = append(l.aggregated, group)
	}
	l.namespaces = slices.Compact(slices.Sorted(slices.Values(l.namespaces)))
	return l, err
}

// Namespaces returns none if the cloud is not confined.
func (l Limits) Namespaces() []string { return l.namespaces }

// Resources returns none if all are relayed.
func (l Limits) Resources() []string { return l.resources }

// RelaysAggregated says whether the operator has vouched that a group's server shows every caller the same objects.
func (l Limits) RelaysAggregated(group string) bool { return slices.Contains(l.aggregated, group) }

// Resource returns a refusal for a resource that is not relayed.
func (l Limits) Resource(resource schema.GroupResource) error {
	if l.resources == nil || slices.Contains(l.resources, resource.String()) || slices.Contains(l.resources, "*."+resource.Group) {
		return nil
	}
	return protocol.CloudForbidden.Because(fmt.Sprintf("metarelay-cloud does not relay %q: it is not in its --resources", resource))
}

// Namespace returns a refusal for a namespace that is not relayed. "" stands for
// all of them, and is refused by a confined cloud, which has only a part.
func (l Limits) Namespace(namespace string) error {
	switch {
	case l.namespaces == nil || slices.Contains(l.namespaces, namespace):
		return nil
	case namespace == "":
		return protocol.CloudForbidden.Because("metarelay-cloud does not relay all namespaces at once: ask for one that is in its --namespaces")
	}
	return protocol.CloudForbidden.Because(fmt.Sprintf("metarelay-cloud does not relay the namespace %q: it is not in its --namespaces", namespace))
}
