// Package sites confines a Service's endpoints to sites. It knows which Services ask for that and
// which nodes share a site, and makes of an EndpointSlice or Endpoints what one node may see.
//
// An object keeps the cluster's resourceVersion, and clients ignore an update that has no new one.
// So when the sites of an object's endpoints change, the object is stamped, which is a real write.
package sites

import (
	"math"
	"strings"

	"github.com/tidwall/gjson"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/internal/record"
)

// topologyAnnotation, on a Service, names the node label whose values are its sites.
const topologyAnnotation = "metarelay.io/topology"

// KubeEdge's way to ask for the same, with its node groups as the sites.
const (
	nodeGroupAnnotation = "apps.kubeedge.io/service-topology"
	nodeGroupRange      = "range-nodegroup"
	nodeGroupLabel      = "apps.kubeedge.io/belonging-to"
)

// rule is what a Service asks for. The zero rule shows every node all endpoints.
type rule struct {
	confines bool
	// label is the same on all nodes of a site. A node without it is a site of its own.
	label string
}

// ruleOf is the only reader of a Service's annotations. A value that is no label's name confines too, as no node has that label.
func ruleOf(service []byte) rule {
	annotations := gjson.GetBytes(service, "metadata.annotations")
	value := annotations.Get(gjson.Escape(topologyAnnotation))
	if !value.Exists() && annotations.Get(gjson.Escape(nodeGroupAnnotation)).Str == nodeGroupRange {
		return rule{confines: true, label: nodeGroupLabel}
	}
	return rule{confines: value.Exists(), label: strings.Clone(value.Str)}
}

func (r rule) logIfInvalid(service string) {
	if problems := validation.IsQualifiedName(r.label); r.confines && len(problems) > 0 {
		klog.ErrorS(nil, "A Service's annotation is no label's name, so each node sees only its own endpoints of it",
			"service", service, "annotation", topologyAnnotation, "cause", problems[0])
	}
}

// Kind is one of the two resources that have a Service's endpoints.
type Kind int

// The kinds. Other stands for every other resource.
const (
	Other Kind = iota
	EndpointSlices
	Endpoints
)

// KindOf returns a resource's kind.
func KindOf(resource schema.GroupResource) Kind {
	switch resource {
	case discoveryv1.Resource("endpointslices"):
		return EndpointSlices
	case corev1.Resource("endpoints"):
		return Endpoints
	}
	return Other
}

func (k Kind) name() string {
	if k == EndpointSlices {
		return "EndpointSlice"
	}
	return "Endpoints"
}

// Ref is what ties an object to its rule. It shares no memory with the object.
type Ref struct {
	// service is the Service's key, or empty if the object names none.
	service string
	uid     string
	version uint64
	stamp   stamp
	// stampedOver is the version that the stamp replaced.
	stampedOver string
}

// RefOf reads an object's JSON, of which it needs only the metadata.
func (k Kind) RefOf(object []byte) Ref {
	metadata := gjson.GetBytes(object, "metadata")
	ref := Ref{uid: strings.Clone(metadata.Get("uid").Str)}
	ref.stamp, ref.stampedOver = stampOf(metadata)
	name := metadata.Get("name").Str
	if k == EndpointSlices {
		name = metadata.Get("labels." + gjson.Escape(discoveryv1.LabelServiceName)).Str
	}
	if name != "" {
		ref.service = record.Key(metadata.Get("namespace").Str, name)
	}
	var err error
	if ref.version, err = record.ParseVersion(metadata.Get("resourceVersion").Str); err != nil {
		ref.version = math.MaxUint64 // the answer to a dry run is newer than anything
	}
	return ref
}

func (r Ref) namespace() string {
	namespace, _, _ := strings.Cut(r.service, "/")
	return namespace
}
