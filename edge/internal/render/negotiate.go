// Package render turns stored JSON into what the apiserver would have sent: JSON,
// YAML or protobuf, of whole objects, of their metadata, or of a table.
package render

import (
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/munnerz/goautoneg"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// The forms that a client can ask for with `as=`.
const (
	asTable       = "Table"
	asPartial     = "PartialObjectMetadata"
	asPartialList = "PartialObjectMetadataList"
)

var (
	mediaTypes = []string{runtime.ContentTypeJSON, runtime.ContentTypeYAML, runtime.ContentTypeProtobuf}
	watchTypes = []string{runtime.ContentTypeJSON + ";stream=watch", runtime.ContentTypeProtobuf + ";stream=watch"}
)

// Format is how one response is written.
type Format struct {
	mediaType string
	// as is the form, in version asVersion of meta.k8s.io, or "" for the objects themselves.
	as, asVersion string
	pretty        bool
	includeObject metav1.IncludeObjectPolicy

	gvr      schema.GroupVersionResource
	resource *protocol.Resource
	// headed is set once a watch has had its table's columns.
	headed bool
	// inMessages is set by UseMessages.
	inMessages bool

	boundEncode func(json []byte) ([]byte, error)
}

// Plain is the format for what is no resource's object: a Status, or with as, a
// document in that form. It is JSON if nothing else fits.
func Plain(r *http.Request, as string) *Format {
	f := &Format{mediaType: runtime.ContentTypeJSON, pretty: wantsPretty(r)}
	for _, clause := range acceptOf(r) {
		if mediaType := mediaTypeOf(clause); mediaType != "" && clause.Params["as"] == as {
			f.mediaType = mediaType
			break
		}
	}
	return f
}

func acceptOf(r *http.Request) []goautoneg.Accept {
	header := r.Header.Get("Accept")
	if header == "" {
		header = runtime.ContentTypeJSON
	}
	return goautoneg.ParseAccept(header)
}

func mediaTypeOf(clause goautoneg.Accept) string {
	for _, mediaType := range mediaTypes {
		subType := strings.TrimPrefix(mediaType, "application/")
		if clause.Type == "application" && (clause.SubType == subType || clause.SubType == "*") || clause.Type == "*" && clause.SubType == "*" {
			return mediaType
		}
	}
	return ""
}

func wantsPretty(r *http.Request) bool {
	if value := r.URL.Query().Get("pretty"); value != "" {
		pretty, _ := strconv.ParseBool(value) // as in the apiserver, anything else is no
		return pretty
	}
	agent := r.UserAgent()
	return strings.HasPrefix(agent, "curl") || strings.HasPrefix(agent, "Wget") || strings.HasPrefix(agent, "Mozilla")
}

// ErrNoSchema marks a request for protobuf alone, of a kind that this release has no definition of.
var ErrNoSchema = notAcceptable("this release of metarelay-edge cannot write this kind as protobuf")

// Route is the cruder check that the apiserver's router makes first, for all but custom resources.
func Route(r *http.Request, offered ...string) error {
	for _, clause := range acceptOf(r) {
		if named := clause.Type + "/" + clause.SubType; named == "*/*" || slices.Contains(offered, named) {
			return nil
		}
	}
	refusal := notAcceptable("406: Not Acceptable\n\nAvailable representations: " + strings.Join(offered, ", "))
	refusal.ErrStatus.Details = &metav1.StatusDetails{}
	return refusal
}

// RouteDocument is Route for a discovery document.
func RouteDocument(r *http.Request) error { return Route(r, mediaTypes...) }

// Negotiate picks the format for a get, list or watch, or returns the apiserver's 406.
func Negotiate(r *http.Request, verb string, gvr schema.GroupVersionResource, resource *protocol.Resource) (*Format, error) {
	if routed := mediaTypes; !resource.Custom {
		if verb != "get" {
			routed = append(slices.Clone(routed), watchTypes...)
		}
		if err := Route(r, routed...); err != nil {
			return nil, err
		}
	}
	var refusal error = notAcceptable("only the following media types are accepted: " + strings.Join(mediaTypes, ", "))
	for _, clause := range acceptOf(r) {
		f := &Format{
			mediaType: mediaTypeOf(clause), as: clause.Params["as"], asVersion: clause.Params["v"], gvr: gvr, resource: resource,
			pretty: verb != "watch" && (wantsPretty(r) || clause.Params["pretty"] == "1"),
		}
		if !f.possible(clause) {
			continue
		}
		if f.protobuf() && f.as == "" && !hasSchema(f.kind()) {
			refusal = ErrNoSchema
			continue
		}
		return f, f.check(r, verb)
	}
	return nil, refusal
}

// Wanted is what a client wants of each object.
type Wanted int

// Nothing means that no format is acceptable, whatever the resource.
const (
	Nothing Wanted = iota
	WholeObjects
	MetadataOnly
	TableRows
)

// Wants says, before the resource is known, the most that Negotiate will need.
func Wants(r *http.Request) Wanted {
	for _, clause := range acceptOf(r) {
		f := &Format{mediaType: mediaTypeOf(clause), as: clause.Params["as"], asVersion: clause.Params["v"], resource: &protocol.Resource{}}
		switch {
		case !f.possible(clause):
		case f.as == "":
			return WholeObjects
		case f.as == asTable:
			return TableRows
		default:
			return MetadataOnly
		}
	}
	return Nothing
}

func (f *Format) possible(clause goautoneg.Accept) bool {
	if stream := clause.Params["stream"]; f.mediaType == "" || stream != "" && stream != "watch" {
		return false
	}
	if f.as == "" && f.asVersion == "" && clause.Params["g"] == "" {
		return !f.protobuf() || !f.resource.Custom
	}
	if clause.Params["g"] != metav1.GroupName || f.asVersion != "v1" && f.asVersion != "v1beta1" {
		return false
	}
	return f.as == asPartial || f.as == asPartialList || f.as == asTable && !f.protobuf()
}

func (f *Format) check(r *http.Request, verb string) error {
	f.includeObject = metav1.IncludeObjectPolicy(r.URL.Query().Get("includeObject"))
	switch {
	case verb == "watch" && f.mediaType == runtime.ContentTypeYAML:
		return notAcceptable("only the following media types are accepted: " + strings.Join(watchTypes, ", "))
	case f.as == asPartial && verb == "list":
		return notAcceptable("you requested PartialObjectMetadata, but the requested object is a list")
	case f.as == asPartialList && verb != "list":
		return notAcceptable("you requested PartialObjectMetadataList, but the requested object is not a list")
	case f.as == asTable && f.includeObject != "" && f.includeObject != metav1.IncludeNone &&
		f.includeObject != metav1.IncludeMetadata && f.includeObject != metav1.IncludeObject:
		return apierrors.NewBadRequest("Unable to convert to Table as requested: includeObject: Invalid value: " +
			strconv.Quote(string(f.includeObject)) + ": must be 'Metadata', 'Object', 'None', or empty")
	}
	return nil
}

func notAcceptable(message string) *apierrors.StatusError {
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusNotAcceptable, Reason: metav1.StatusReasonNotAcceptable, Message: message,
	}}
}

// IsTable says whether the client asked for a table.
func (f *Format) IsTable() bool { return f.as == asTable }

// ContentType is the header of a get or a list, and WatchContentType that of a watch.
func (f *Format) ContentType() string { return f.mediaType }

// WatchContentType is described at ContentType.
func (f *Format) WatchContentType() string {
	if f.protobuf() {
		return f.mediaType + ";stream=watch"
	}
	return f.mediaType
}

func (f *Format) protobuf() bool { return f.mediaType == runtime.ContentTypeProtobuf }

func (f *Format) kind() schema.GroupVersionKind {
	return f.gvr.GroupVersion().WithKind(f.resource.Kind)
}

func (f *Format) metaKind(kind string) schema.GroupVersionKind {
	return schema.GroupVersionKind{Group: metav1.GroupName, Version: f.asVersion, Kind: kind}
}
