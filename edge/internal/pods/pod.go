package pods

import (
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// OptOutLabel keeps a pod's calls away from the edge if its value is "false".
const OptOutLabel = "metarelay.io/enabled"

// Pod is what the node's jobs need to know of one of its pods. It never changes.
type Pod struct {
	Namespace, Name, UID string
	// Account is the name of its service account.
	Account             string
	Labels              labels.Set
	Hostname, Subdomain string
	HostNetwork         bool
	Terminating         bool
	NamedPorts          map[PortName]int32
	Status
	// Direct says that it has a running container which was not started behind the edge, and so may not trust the node's CA.
	Direct bool

	grace time.Duration
}

// PortName is how a Service refers to a container's port.
type PortName struct {
	Name     string
	Protocol corev1.Protocol
}

// Status is the part of a pod's status that only its kubelet knows.
type Status struct {
	Addresses []netip.Addr `json:"addresses,omitempty"`
	Ready     bool         `json:"ready,omitempty"`
	// Ended says that it has succeeded or failed.
	Ended bool `json:"ended,omitempty"`
	// Running are the IDs of its running containers.
	Running []string `json:"running,omitempty"`
}

// OptedOut says that the pod's calls are not for the edge.
func (p *Pod) OptedOut() bool { return p.Labels[OptOutLabel] == "false" }

func podOf(pod *corev1.Pod) Pod {
	p := Pod{
		Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID), Account: pod.Spec.ServiceAccountName, Labels: pod.Labels,
		Hostname: pod.Spec.Hostname, Subdomain: pod.Spec.Subdomain, HostNetwork: pod.Spec.HostNetwork, Terminating: pod.DeletionTimestamp != nil,
		NamedPorts: map[PortName]int32{}, Status: statusOf(pod), grace: GraceOf(pod),
	}
	sidecars := slices.DeleteFunc(slices.Clone(pod.Spec.InitContainers), func(c corev1.Container) bool { return c.RestartPolicy == nil })
	// Of two ports with one name, the first counts.
	for _, container := range slices.Backward(slices.Concat(pod.Spec.Containers, sidecars)) {
		for _, port := range container.Ports {
			p.NamedPorts[PortName{port.Name, port.Protocol}] = port.ContainerPort
		}
	}
	return p
}

func statusOf(pod *corev1.Pod) Status {
	s := Status{Ready: ready(pod), Ended: pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed}
	for _, ip := range append([]corev1.PodIP{{IP: pod.Status.PodIP}}, pod.Status.PodIPs...) {
		address, err := netip.ParseAddr(ip.IP)
		if err == nil && !slices.ContainsFunc(s.Addresses, func(other netip.Addr) bool { return other.Is4() == address.Is4() }) {
			s.Addresses = append(s.Addresses, address)
		}
	}
	for _, container := range containersOf(pod) {
		if container.State.Running != nil {
			s.Running = append(s.Running, container.ContainerID)
		}
	}
	return s
}

func containersOf(pod *corev1.Pod) []corev1.ContainerStatus {
	return slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
}

// ready works the condition out as the kubelet does. The cluster overwrites Ready itself while the node is unreachable, but not what it is made of.
func ready(pod *corev1.Pod) bool {
	containers := conditionOf(pod, corev1.ContainersReady)
	if containers == "" {
		return conditionOf(pod, corev1.PodReady) == corev1.ConditionTrue
	}
	closed := func(gate corev1.PodReadinessGate) bool {
		return conditionOf(pod, gate.ConditionType) != corev1.ConditionTrue
	}
	return containers == corev1.ConditionTrue && !slices.ContainsFunc(pod.Spec.ReadinessGates, closed)
}

// conditionOf returns "" for a condition that the pod lacks.
func conditionOf(pod *corev1.Pod, kind corev1.PodConditionType) corev1.ConditionStatus {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == kind {
			return condition.Status
		}
	}
	return ""
}
