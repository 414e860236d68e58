package overlay

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	netutils "k8s.io/utils/net"
)

// The rules for kube-proxy alone decide where the node's own packets go.

// leadSliceHere has the kubernetes Service end at the edge.
func (n Node) leadSliceHere(slice []byte) []byte {
	if gjson.GetBytes(slice, "addressType").Str != string(discoveryv1.AddressTypeIPv4) {
		return nil
	}
	slice = set(slice, "endpoints", []discoveryv1.Endpoint{{
		Addresses: []string{n.Address.Addr().String()}, Conditions: discoveryv1.EndpointConditions{Ready: new(true)}, NodeName: &n.Name,
	}})
	return set(slice, "ports", []discoveryv1.EndpointPort{{Name: new("https"), Protocol: new(corev1.ProtocolTCP), Port: new(int32(n.Address.Port()))}})
}

func endpointsIn(slice []byte) (endpoints []netip.AddrPort) {
	port := uint16(gjson.GetBytes(slice, "ports.0.port").Uint()) //nolint:gosec // a port
	for _, text := range gjson.GetBytes(slice, "endpoints.#.addresses.0").Array() {
		if address, err := netip.ParseAddr(text.Str); err == nil {
			endpoints = append(endpoints, netip.AddrPortFrom(address, port))
		}
	}
	return endpoints
}

// hideReserved takes the addresses that the link needs out of a Service. kube-proxy would send the link to
// the Service's pods, which the node may have no route to, and which it could never learn to have moved.
func hideReserved(f *facts, service []byte) (changed []byte) {
	for _, list := range []struct{ path, address string }{{"spec.externalIPs", "@this"}, {"status.loadBalancer.ingress", "ip"}} {
		var kept []string
		all := gjson.GetBytes(service, list.path).Array()
		for _, member := range all {
			// kube-proxy reads an address as leniently.
			address, _ := netip.AddrFromSlice(netutils.ParseIPSloppy(member.Get(list.address).Str))
			if !slices.Contains(f.reserved, address.Unmap()) {
				kept = append(kept, member.Raw)
			}
		}
		if len(kept) < len(all) {
			service = setRaw(service, list.path, []byte("["+strings.Join(kept, ",")+"]"))
			changed = service
		}
	}
	return changed
}
