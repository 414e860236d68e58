package overlay

import (
	"maps"
	"net/netip"
	"reflect"
	"strings"
	"sync/atomic"

	"github.com/tidwall/gjson"
	corev1 "k8s.io/api/core/v1"
	kubejson "k8s.io/apimachinery/pkg/util/json"
)

const apiserverService = "default/kubernetes"

// service is what decides the endpoints of a Service with a selector.
type service struct {
	Selector map[string]string    `json:"selector"`
	Ports    []corev1.ServicePort `json:"ports"`
	Families []corev1.IPFamily    `json:"ipFamilies"`
	Type     corev1.ServiceType   `json:"type"`
	// PublishNotReady has all its pods count as ready.
	PublishNotReady bool `json:"publishNotReadyAddresses"`
}

// services is the cluster's at one time. It never changes.
type services struct {
	// byNamespace has those with a selector, by name.
	byNamespace map[string]map[string]*service
	apiserver   netip.AddrPort
}

// serviceTable implements nodeclient.Table. A published state shares the namespaces that have not changed.
type serviceTable struct {
	// Fixed.
	changed chan struct{}

	published atomic.Pointer[services]

	// Owned by the follower. copied has the namespaces of next that no published state shares.
	next   services
	copied map[string]bool
}

func newServiceTable() *serviceTable { return &serviceTable{changed: make(chan struct{}, 1)} }

func keyOf(object []byte) string {
	metadata := gjson.GetBytes(object, "metadata")
	return metadata.Get("namespace").Str + "/" + metadata.Get("name").Str
}

func (t *serviceTable) Clear() {
	t.next, t.copied = services{byNamespace: map[string]map[string]*service{}}, map[string]bool{}
}

func (t *serviceTable) Put(object []byte) {
	spec := gjson.GetBytes(object, "spec")
	if keyOf(object) == apiserverService {
		address, _ := netip.ParseAddr(spec.Get("clusterIP").Str)                                // the zero value leads nowhere
		t.next.apiserver = netip.AddrPortFrom(address, uint16(spec.Get("ports.0.port").Uint())) //nolint:gosec // a port
	}
	s := &service{}
	if kubejson.Unmarshal([]byte(spec.Raw), s) != nil || len(s.Selector) == 0 || s.Type == corev1.ServiceTypeExternalName {
		s = nil
	}
	t.set(object, s)
}

func (t *serviceTable) Remove(object []byte) { t.set(object, nil) }

func (t *serviceTable) set(object []byte, s *service) {
	metadata := gjson.GetBytes(object, "metadata")
	namespace, name := metadata.Get("namespace").Str, metadata.Get("name").Str
	if reflect.DeepEqual(t.next.byNamespace[namespace][name], s) {
		return
	}
	if !t.copied[namespace] {
		own := map[string]*service{}
		maps.Copy(own, t.next.byNamespace[namespace])
		t.next.byNamespace[strings.Clone(namespace)] = own
		t.copied[namespace] = true
	}
	if s != nil {
		t.next.byNamespace[namespace][strings.Clone(name)] = s
		return
	}
	delete(t.next.byNamespace[namespace], name)
	if len(t.next.byNamespace[namespace]) == 0 {
		delete(t.next.byNamespace, namespace)
		delete(t.copied, namespace)
	}
}

func (t *serviceTable) Publish() {
	t.published.Store(&services{byNamespace: maps.Clone(t.next.byNamespace), apiserver: t.next.apiserver})
	clear(t.copied)
	select {
	case t.changed <- struct{}{}:
	default:
	}
}
