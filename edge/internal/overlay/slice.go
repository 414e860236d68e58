package overlay

import (
	"bytes"
	"reflect"
	"slices"

	"github.com/tidwall/gjson"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	kubejson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/utils/ptr"
)

// sliceController manages the slices of Services with a selector.
const sliceController = "endpointslice-controller.k8s.io"

func serviceOfSlice(slice []byte) string {
	metadata := gjson.GetBytes(slice, "metadata")
	return metadata.Get("namespace").Str + "/" + metadata.Get("labels."+gjson.Escape(discoveryv1.LabelServiceName)).Str
}

// concerns is a quick look at whether an object has, or should have, endpoints on the node.
func (n Node) concerns(f *facts, service string, object []byte) bool {
	return f.service(service) != nil && (len(f.backends[service].all) > 0 || bytes.Contains(object, []byte(`"`+n.Name+`"`)))
}

// correctSlice makes a slice's endpoints on this node what the kubelet says they are. A pod that the slice lacks is
// added if it has the slice's ports. So one may be in several slices of a Service, which readers must allow for anyway.
func (n Node) correctSlice(f *facts, object []byte) []byte {
	service := serviceOfSlice(object)
	var slice discoveryv1.EndpointSlice
	if !n.concerns(f, service, object) || kubejson.Unmarshal(object, &slice) != nil {
		return nil
	}
	if manager := slice.Labels[discoveryv1.LabelManagedBy]; manager != sliceController && manager != "" || slice.AddressType == discoveryv1.AddressTypeFQDN {
		return nil
	}
	family := corev1.IPFamily(slice.AddressType)
	missing := slices.DeleteFunc(slices.Clone(f.backends[service].all), func(b backend) bool { return b.addressIn(family) == "" })
	endpoints := []discoveryv1.Endpoint{}
	for _, endpoint := range slice.Endpoints {
		if !n.hosts(endpoint.NodeName, endpoint.TargetRef) {
			endpoints = append(endpoints, endpoint)
		} else if i := slices.IndexFunc(missing, func(b backend) bool { return b.is(endpoint.TargetRef) }); i >= 0 {
			endpoints = append(endpoints, missing[i].over(endpoint, family))
			missing = slices.Delete(missing, i, i+1)
		}
	}
	ports := portsOfSlice(&slice)
	// A slice without endpoints has no use for its ports, and may have none.
	if len(endpoints) == 0 && len(missing) > 0 && !slices.ContainsFunc(missing, func(b backend) bool { return slices.Equal(b.Ports, ports) }) {
		ports = missing[0].Ports
		object = set(object, "ports", slicePorts(ports))
	}
	for _, b := range missing {
		if slices.Equal(b.Ports, ports) {
			endpoints = append(endpoints, b.over(discoveryv1.Endpoint{NodeName: &n.Name, TargetRef: b.reference()}, family))
		}
	}
	if slices.EqualFunc(endpoints, slice.Endpoints, func(a, b discoveryv1.Endpoint) bool { return reflect.DeepEqual(a, b) }) {
		return nil
	}
	return set(object, "endpoints", endpoints)
}

func (n Node) hosts(node *string, target *corev1.ObjectReference) bool {
	return ptr.Deref(node, "") == n.Name && target != nil && target.Kind == "Pod"
}

func (b backend) is(target *corev1.ObjectReference) bool {
	return target.Name == b.Name && (target.UID == "" || string(target.UID) == b.UID)
}

func (b backend) reference() *corev1.ObjectReference {
	return &corev1.ObjectReference{Kind: "Pod", Namespace: b.Namespace, Name: b.Name, UID: types.UID(b.UID)}
}

// over keeps an endpoint's zone and hints.
func (b backend) over(endpoint discoveryv1.Endpoint, family corev1.IPFamily) discoveryv1.Endpoint {
	endpoint.Addresses = []string{b.addressIn(family)}
	endpoint.Conditions = discoveryv1.EndpointConditions{Ready: &b.Ready, Serving: &b.Serving, Terminating: &b.Terminating}
	if b.Hostname != "" {
		endpoint.Hostname = &b.Hostname
	}
	return endpoint
}

func portsOfSlice(slice *discoveryv1.EndpointSlice) (ports []port) {
	for _, p := range slice.Ports {
		ports = append(ports, port{ptr.Deref(p.Name, ""), ptr.Deref(p.Protocol, corev1.ProtocolTCP), ptr.Deref(p.Port, 0)})
	}
	return sortPorts(ports)
}

func slicePorts(ports []port) []discoveryv1.EndpointPort {
	all := []discoveryv1.EndpointPort{}
	for _, p := range ports {
		all = append(all, discoveryv1.EndpointPort{Name: &p.Name, Protocol: &p.Protocol, Port: &p.Number})
	}
	return all
}
