package collection

import (
	"context"
	"fmt"
	"net/url"
	"slices"

	"github.com/tidwall/gjson"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// refuseAggregated returns Unsupported unless the apiserver itself stores the resource.
// Another server may show each caller something else, so the cloud's own view of it is nobody's.
func (c *Collection) refuseAggregated(ctx context.Context) error {
	if c.GVR.Group == "" || c.limits.RelaysAggregated(c.GVR.Group) {
		return nil
	}
	// A list, because a cloud that may list everything may get very little.
	byName := url.Values{"fieldSelector": {selector.NameField + "=" + c.GVR.Version + "." + c.GVR.Group}}
	services, err := c.get(ctx, "/apis/apiregistration.k8s.io/v1/apiservices", byName, protocol.MaxObject)
	switch {
	case withheld(err):
		return c.refuseUnlessKnown(ctx)
	case err != nil:
		return err
	case gjson.GetBytes(services, "items.0.spec.service").IsObject():
		return protocol.Unsupported.Because(fmt.Sprintf("%s is an aggregated API, and not in --relay-aggregated-groups", c.GVR.Group))
	}
	return nil
}

// refuseUnlessKnown is for a cloud that may not list APIServices.
func (c *Collection) refuseUnlessKnown(ctx context.Context) error {
	if scheme.Scheme.IsGroupRegistered(c.GVR.Group) || slices.Contains([]string{"apiextensions.k8s.io", "apiregistration.k8s.io"}, c.GVR.Group) {
		return nil
	}
	_, err := c.crd(ctx)
	if !withheld(err) {
		return err
	}
	klog.V(1).InfoS("Forwarding a resource that may be aggregated; let the cloud list apiservices to hold it on nodes", "resource", c.GVR.GroupResource().String())
	return protocol.Unsupported.Because(fmt.Sprintf("metarelay-cloud may not list apiservices, so it cannot tell whether %s is an aggregated API", c.GVR.Group))
}
