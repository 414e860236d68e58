package forward

import (
	"net/http"
	"net/url"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/client-go/kubernetes/scheme"
)

var requestInfo = &request.RequestInfoFactory{APIPrefixes: sets.NewString("api", "apis"), GrouplessAPIPrefixes: sets.NewString("api")}

// describe reads a request as the apiserver will. It returns nil for one that is not about a resource.
func (f *Forwarder) describe(outgoing *http.Request) *request.RequestInfo {
	info, err := requestInfo.NewRequestInfo(&http.Request{
		Method: outgoing.Method, URL: &url.URL{Path: strings.TrimPrefix(outgoing.URL.Path, strings.TrimSuffix(f.base.Path, "/")), RawQuery: outgoing.URL.RawQuery},
	})
	if err != nil || !info.IsResourceRequest {
		return nil
	}
	return info
}

// withinLimits refuses what a view would be refused too, so that no way of asking gets round the operator's settings.
func (f *Forwarder) withinLimits(info *request.RequestInfo) error {
	if info == nil {
		return nil
	}
	gvr := schema.GroupVersionResource{Group: info.APIGroup, Version: info.APIVersion, Resource: info.Resource}
	if err := f.limits.Resource(gvr.GroupResource()); err != nil {
		return err
	}
	// The name of a Namespace counts as the request's namespace, though the object lies in none.
	inOne := info.Namespace != "" && gvr.GroupResource() != schema.GroupResource{Resource: "namespaces"}
	if err := f.limits.Namespace(info.Namespace); err != nil && (inOne || f.catalog.Namespaced(gvr)) {
		return err
	}
	return nil
}

// stores says whether a request may store something, if it succeeds.
func (f *Forwarder) stores(r *http.Request, info *request.RequestInfo) bool {
	switch {
	case info == nil || r.URL.Query().Has("dryRun"):
	case r.Method == http.MethodGet || r.Method == http.MethodHead || r.Method == http.MethodOptions:
	case info.APIGroup == "authentication.k8s.io" || info.APIGroup == "authorization.k8s.io":
	case info.Subresource == "token" || f.connects(info):
	default:
		return true
	}
	return false
}

// connects says whether a subresource leads to another server, whose answer may be a stream without an end.
func (f *Forwarder) connects(info *request.RequestInfo) bool {
	switch info.Subresource {
	case "", "status", "scale":
		return false
	case "proxy", "exec", "attach", "portforward":
		return true
	}
	// A custom resource has no other subresource, so this is an aggregated API's.
	return !scheme.Scheme.IsGroupRegistered(info.APIGroup) && !f.limits.RelaysAggregated(info.APIGroup)
}
