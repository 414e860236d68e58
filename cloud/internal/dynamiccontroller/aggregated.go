package dynamiccontroller

import (
	"context"
	"fmt"
	"net/url"
	"slices"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// refuseAggregated returns Unsupported unless the apiserver itself stores the resource.
// Another server may show each caller something else, so the cloud's own view of it is nobody's.
func (a api) refuseAggregated(ctx context.Context) error {
	if a.gvr.Group == "" || a.limits.RelaysAggregated(a.gvr.Group) {
		return nil
	}
	// A list, because a cloud that may list everything may get very little.
	byName := url.Values{"fieldSelector": {selector.NameField + "=" + a.gvr.Version + "." + a.gvr.Group}}
	services, err := a.cluster.Get(ctx, "/apis/apiregistration.k8s.io/v1/apiservices", byName, protocol.MaxObject)
	switch {
	case apierrors.IsForbidden(err) || apierrors.IsNotFound(err):
		return a.refuseUnlessKnown(ctx)
	case err != nil:
		return err
	case gjson.GetBytes(services, "items.0.spec.service").IsObject():
		return protocol.Unsupported.Because(fmt.Sprintf("%s is an aggregated API, and not in --relay-aggregated-groups", a.gvr.Group))
	}
	return nil
}

// refuseUnlessKnown is for a cloud that may not list APIServices.
func (a api) refuseUnlessKnown(ctx context.Context) error {
	if scheme.Scheme.IsGroupRegistered(a.gvr.Group) || slices.Contains([]string{"apiextensions.k8s.io", "apiregistration.k8s.io"}, a.gvr.Group) {
		return nil
	}
	_, err := a.definition(ctx)
	if !apierrors.IsForbidden(err) && !apierrors.IsNotFound(err) {
		return err
	}
	klog.V(1).InfoS("Forwarding a resource that may be aggregated; let the cloud list apiservices to hold it on nodes", "resource", a.gvr.GroupResource().String())
	return protocol.Unsupported.Because(fmt.Sprintf("metarelay-cloud may not list apiservices, so it cannot tell whether %s is an aggregated API", a.gvr.Group))
}
