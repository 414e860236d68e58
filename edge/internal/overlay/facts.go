package overlay

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/metarelay/metarelay/edge/internal/pods"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// facts is all that the rules go by, at one time. It never changes once the history has it.
type facts struct {
	// loaded is false until the node has its pods and the Services. Endpoints are left alone until then.
	loaded bool
	services
	// backends are the node's pods behind each Service that has any, by its key.
	backends map[string]backends
	reserved []netip.Addr

	// Set by the history.
	generation uint64
	replaced   chan struct{}
}

type backends struct {
	all   []backend
	stamp string
}

// backend is a pod as one Service's endpoint.
type backend struct {
	Namespace, Name, UID, Hostname string
	Addresses                      []netip.Addr
	// Ports are in the order of their names.
	Ports                       []port
	Ready, Serving, Terminating bool
}

type port struct {
	Name     string
	Protocol corev1.Protocol
	Number   int32
}

func sortPorts(ports []port) []port {
	slices.SortFunc(ports, func(a, b port) int { return cmp.Compare(a.Name, b.Name) })
	return ports
}

func gather(all *services, local *pods.State, reserved []netip.Addr) *facts {
	f := &facts{loaded: all != nil && local.Loaded, backends: map[string]backends{}, reserved: reserved}
	if all != nil {
		f.services = *all
	}
	for _, pod := range local.Pods {
		if pod.Ended || len(pod.Addresses) == 0 {
			continue
		}
		for name, s := range f.byNamespace[pod.Namespace] {
			if labels.ValidatedSetSelector(s.Selector).Matches(pod.Labels) {
				key := pod.Namespace + "/" + name
				f.backends[key] = backends{all: append(f.backends[key].all, s.backendOf(name, pod))}
			}
		}
	}
	for key, b := range f.backends {
		b.stamp = fmt.Sprint(protocol.DigestOf(fmt.Appendf(nil, "%v %v", b.all, f.service(key).Families)))
		f.backends[key] = b
	}
	return f
}

// backendOf follows the rules of the cluster's own EndpointSlice controller.
func (s *service) backendOf(name string, pod *pods.Pod) backend {
	b := backend{
		Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Addresses: pod.Addresses,
		Ready: s.PublishNotReady || pod.Ready && !pod.Terminating, Serving: pod.Ready, Terminating: pod.Terminating,
	}
	if pod.Subdomain == name {
		b.Hostname = pod.Hostname
	}
	for _, p := range s.Ports {
		number := p.TargetPort.IntVal
		if p.TargetPort.Type == intstr.String {
			number = pod.NamedPorts[pods.PortName{Name: p.TargetPort.StrVal, Protocol: p.Protocol}]
		}
		if number != 0 {
			b.Ports = append(b.Ports, port{p.Name, p.Protocol, number})
		}
	}
	sortPorts(b.Ports)
	return b
}

// addressIn returns "" if the pod has none of that family.
func (b backend) addressIn(family corev1.IPFamily) string {
	for _, address := range b.Addresses {
		if address.Is4() == (family == corev1.IPv4Protocol) {
			return address.String()
		}
	}
	return ""
}

// service returns nil unless the Service has a selector, and the node knows its pods.
func (f *facts) service(key string) *service {
	if !f.loaded {
		return nil
	}
	namespace, name, _ := strings.Cut(key, "/")
	return f.byNamespace[namespace][name]
}

func (f *facts) stampOfService(key string) string {
	if f.service(key) == nil {
		return ""
	}
	return "selects " + f.backends[key].stamp
}

func (f *facts) stampOfReserved(string) string { return fmt.Sprint(f.reserved) }
