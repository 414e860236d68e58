package metaserver

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	optionscheme "k8s.io/apimachinery/pkg/apis/meta/internalversion/scheme"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// errUnknownParameter marks a request that the apiserver may answer otherwise than the node would.
var errUnknownParameter = errors.New("the request has a parameter that the node does not handle")

// parse reads the request's scope and options. Even with an error it sets the
// scope where it can, as the apiserver refuses a caller before it looks at options.
func (r *read) parse() error {
	info, query := r.info, r.r.URL.Query()
	scope := protocol.Scope{Group: info.APIGroup, Version: info.APIVersion, Resource: info.Resource, Namespace: info.Namespace}
	if scope.Group == "" && scope.Resource == "namespaces" {
		scope.Namespace = ""
	}
	named := len(info.Parts) > 1
	if named {
		scope.Fields = fields.OneTermEqualSelector(selector.NameField, info.Name).String()
	}
	var err error
	if !plainPath(r.r.URL.Path) {
		return noSuchResource()
	}
	if r.scope, err = selector.Parse(scope); err != nil {
		return noSuchResource()
	}
	if query.Get("shardSelector") != "" || query.Has("export") {
		return errUnknownParameter
	}
	if _, err := time.ParseDuration(cmp.Or(query.Get("timeout"), "0")); err != nil && info.Verb != "watch" {
		return errUnknownParameter
	}
	if info.Verb == "get" {
		r.options.ResourceVersion = query.Get("resourceVersion")
		return r.parseVersion()
	}
	if err := optionscheme.ParameterCodec.DecodeParameters(query, metav1.SchemeGroupVersion, &r.options); err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	scope.Labels = query.Get("labelSelector")
	if !named {
		scope.Fields = query.Get("fieldSelector")
	} else if query.Get("fieldSelector") != "" {
		return errUnknownParameter
	}
	selected, err := selector.Parse(scope)
	if err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	r.scope, r.options.Watch = selected, info.Verb == "watch"
	internalversion.SetListOptionsDefaults(&r.options, true)
	if errs := validation.ValidateListOptions(&r.options, true); len(errs) > 0 {
		return apierrors.NewInvalid(schema.GroupKind{Group: metav1.GroupName, Kind: "ListOptions"}, "", errs)
	}
	return r.parseVersion()
}

// ScopeOf returns the scope that a GET of a path, with its selectors, would read.
func ScopeOf(uri string) (*selector.Selector, error) {
	parsed, err := url.ParseRequestURI(uri)
	r := &read{call: &call{r: &http.Request{Method: http.MethodGet, URL: parsed}}}
	if err == nil {
		r.info, err = source.RequestInfo.NewRequestInfo(r.r)
	}
	if err != nil || !r.info.IsResourceRequest || r.info.Subresource != "" {
		return nil, errors.New("expected an API path such as /api/v1/namespaces/shop/configmaps?labelSelector=app=till")
	}
	values, err := url.ParseQuery(parsed.RawQuery)
	for name := range values {
		if name != "labelSelector" && name != "fieldSelector" {
			err = fmt.Errorf("parameter %q is neither labelSelector nor fieldSelector", name)
		}
	}
	if err == nil {
		err = r.parse()
	}
	return r.scope, err
}

// plainPath is false for a path that the apiserver's router reads in its own way.
func plainPath(path string) bool {
	return !strings.Contains(path, "//") && !strings.Contains(path+"/", "/../") && !strings.Contains(path+"/", "/./") && !strings.Contains(path, "%")
}

func (r *read) parseVersion() (err error) {
	text := r.options.ResourceVersion
	if text == "" {
		return nil
	}
	if r.version, err = strconv.ParseUint(text, 10, 64); err == nil {
		return nil
	}
	invalid := field.Invalid(field.NewPath("resourceVersion"), text, err.Error())
	if r.info.Verb == "list" {
		return apierrors.NewBadRequest(fmt.Sprintf("invalid resource version: %v", invalid))
	}
	return status(http.StatusInternalServerError, metav1.StatusReasonUnknown, invalid.Error())
}
