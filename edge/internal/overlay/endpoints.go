package overlay

import (
	"maps"
	"slices"

	"github.com/tidwall/gjson"
	corev1 "k8s.io/api/core/v1"
	kubejson "k8s.io/apimachinery/pkg/util/json"
)

// subset is the API's, whose type is deprecated with the resource.
type subset struct {
	Ready    []address    `json:"addresses,omitempty"`
	NotReady []address    `json:"notReadyAddresses,omitempty"`
	Ports    []subsetPort `json:"ports,omitempty"`
}

type address struct {
	IP        string                  `json:"ip"`
	Hostname  string                  `json:"hostname,omitempty"`
	NodeName  *string                 `json:"nodeName,omitempty"`
	TargetRef *corev1.ObjectReference `json:"targetRef,omitempty"`
}

type subsetPort struct {
	Name        string          `json:"name,omitempty"`
	Port        int32           `json:"port"`
	Protocol    corev1.Protocol `json:"protocol,omitempty"`
	AppProtocol string          `json:"appProtocol,omitempty"`
}

// listed is how Endpoints have a pod.
type listed struct {
	pod, ip string
	ready   bool
}

// correctEndpoints is correctSlice for the older resource, which has one family and no pods that are terminating.
func (n Node) correctEndpoints(f *facts, object []byte) []byte {
	service := keyOf(object)
	if !n.concerns(f, service, object) {
		return nil
	}
	var subsets []subset
	if text := gjson.GetBytes(object, "subsets"); text.Exists() && kubejson.Unmarshal([]byte(text.Raw), &subsets) != nil {
		return nil
	}
	had, has := map[listed]bool{}, map[listed]bool{}
	for i := range subsets {
		subsets[i].Ready = n.without(subsets[i].Ready, true, had)
		subsets[i].NotReady = n.without(subsets[i].NotReady, false, had)
	}
	s := f.service(service)
	family := append(slices.Clone(s.Families), corev1.IPv4Protocol)[0]
	for _, b := range f.backends[service].all {
		if ip := b.addressIn(family); ip != "" && (b.Ready || !b.Terminating) && (len(b.Ports) > 0 || len(s.Ports) == 0) {
			subsets = with(subsets, b, address{IP: ip, Hostname: b.Hostname, NodeName: &n.Name, TargetRef: b.reference()})
			has[listed{b.Name, ip, b.Ready}] = true
		}
	}
	if maps.Equal(had, has) {
		return nil
	}
	return set(object, "subsets", slices.DeleteFunc(subsets, func(s subset) bool { return len(s.Ready)+len(s.NotReady) == 0 }))
}

// without moves the addresses on this node to taken.
func (n Node) without(addresses []address, ready bool, taken map[listed]bool) (others []address) {
	for _, a := range addresses {
		if n.hosts(a.NodeName, a.TargetRef) {
			taken[listed{a.TargetRef.Name, a.IP, ready}] = true
		} else {
			others = append(others, a)
		}
	}
	return others
}

// with adds an address to the subset that has its ports.
func with(subsets []subset, b backend, a address) []subset {
	i := slices.IndexFunc(subsets, func(s subset) bool { return slices.Equal(s.ports(), b.Ports) })
	if i < 0 {
		var added subset
		for _, p := range b.Ports {
			added.Ports = append(added.Ports, subsetPort{Name: p.Name, Port: p.Number, Protocol: p.Protocol})
		}
		i, subsets = len(subsets), append(subsets, added)
	}
	if b.Ready {
		subsets[i].Ready = append(subsets[i].Ready, a)
	} else {
		subsets[i].NotReady = append(subsets[i].NotReady, a)
	}
	return subsets
}

func (s subset) ports() (ports []port) {
	for _, p := range s.Ports {
		ports = append(ports, port{p.Name, p.Protocol, p.Port})
	}
	return sortPorts(ports)
}
