package collection

import (
	"context"
	"fmt"
	"net/url"
	"slices"

	"github.com/tidwall/gjson"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// refuseAggregated returns Unsupported unless the apiserver itself stores the resource.
// Another server may show each caller something else, so the cloud's own view of it is nobody's.
func (c *Collection) refuseAggregated(ctx context.Context) error {
	if c.GVR.Group == "" || c.limits.RelaysAggregated(c.GVR.Group) {
		return nil
	}
	service, err := c.apiService(ctx)
	switch {
	case withheld(err):
		return c.refuseUnlessKnown(ctx)
	case err != nil:
		return err
	case service.Get("spec.service").IsObject():
		return protocol.Unsupported.Because(fmt.Sprintf("%s is an aggregated API, and not in --relay-aggregated-groups", c.GVR.Group))
	}
	return nil
}

// apiService lists first, because a cloud that may list everything may get very little. But one APIService that cannot be decoded fails the list.
func (c *Collection) apiService(ctx context.Context) (gjson.Result, error) {
	const services = "/apis/apiregistration.k8s.io/v1/apiservices"
	name := c.GVR.Version + "." + c.GVR.Group
	list, _, err := c.cluster.Read(ctx, cluster.Call{Path: services, Query: url.Values{"fieldSelector": {selector.NameField + "=" + name}}}, protocol.MaxObject)
	if err == nil || withheld(err) {
		return gjson.GetBytes(list, "items.0"), err
	}
	service, err := c.get(ctx, services+"/"+name, nil, protocol.MaxObject)
	return gjson.ParseBytes(service), err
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
