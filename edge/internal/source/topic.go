package source

import (
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/endpoints/request"
)

// RequestInfo reads requests as the apiserver does.
var RequestInfo = &request.RequestInfoFactory{APIPrefixes: sets.NewString("api", "apis"), GrouplessAPIPrefixes: sets.NewString("api")}

// info returns nil for a request that is not about a resource.
func (r *Request) info() *request.RequestInfo {
	uri, err := url.ParseRequestURI(r.URI)
	if err != nil {
		return nil
	}
	info, err := RequestInfo.NewRequestInfo(&http.Request{Method: r.Method, URL: uri})
	if err != nil || !info.IsResourceRequest {
		return nil
	}
	return info
}

func resourceOf(info *request.RequestInfo) string {
	return schema.GroupResource{Group: info.APIGroup, Resource: info.Resource}.String()
}

// useOf names a request's bytes in the node's status.
func useOf(info *request.RequestInfo) string {
	if info == nil {
		return "forwarded: other paths"
	}
	return "forwarded: " + path.Join(resourceOf(info), info.Subresource)
}

// answeredAtOnce are the subresources that lead to no other server, and have no stream for an answer.
var answeredAtOnce = []string{"", "status", "scale", "token", "eviction", "binding"}

// topicOf says with which of its caller's other requests one may be compressed, or returns "" for none.
//
// A caller may act for others, as the kubelet and an operator do. Whoever chooses a part of one request and sees its size
// can guess at the others of its topic. So a topic never reaches beyond a namespace, nor beyond one Secret or one account's tokens.
func topicOf(r *Request, info *request.RequestInfo) string {
	switch {
	case info == nil || info.Verb == "watch" || info.Verb == "proxy" || !slices.Contains(answeredAtOnce, info.Subresource):
		return ""
	case r.Token == "" && !r.AsNode || r.hasOtherCredential() || info.APIGroup == "authentication.k8s.io":
		return ""
	}
	topic := []string{resourceOf(info), info.Subresource, info.Namespace}
	if resourceOf(info) == "secrets" || info.Subresource == "token" {
		if info.Name == "" {
			return ""
		}
		topic = append(topic, info.Name)
	}
	return strings.Join(topic, "/")
}

func (r *Request) hasOtherCredential() bool {
	for name := range r.Header {
		if strings.HasPrefix(name, "Impersonate-") || name == "Authorization" || name == "Cookie" {
			return true
		}
	}
	return false
}
