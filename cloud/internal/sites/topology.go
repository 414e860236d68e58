package sites

import (
	"context"
	"errors"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/cloud/internal/reach"
)

// ErrUnknown means that no endpoints can be shown for now.
var ErrUnknown = errors.New("metarelay-cloud does not know the Services and Nodes yet, which tell what a node may see of endpoints")

// Topology is the Services' rules and the nodes' sites. It follows the Services' metadata from the first
// time that it is asked about endpoints, and the Nodes' while a Service has a rule.
type Topology struct {
	// Fixed.
	cluster *cluster.Cluster
	limits  reach.Limits
	nodes   *nodes
	changed signal
	ctx     context.Context
	cancel  context.CancelFunc

	mu sync.Mutex
	// services has one for each namespace that the cloud is confined to, or one for all.
	services map[string]*services
	running  sync.WaitGroup
}

// New returns a topology that must be Run.
func New(c *cluster.Cluster, limits reach.Limits) *Topology {
	t := &Topology{cluster: c, limits: limits, services: map[string]*services{}}
	t.nodes = &nodes{collection: t.metadataOf("nodes", metav1.NamespaceAll), changed: &t.changed}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t
}

func (t *Topology) metadataOf(resource, namespace string) *collection.Collection {
	return collection.OfMetadata(t.cluster, t.limits, collection.Target{GVR: corev1.SchemeGroupVersion.WithResource(resource), Namespace: namespace})
}

// Run blocks until ctx ends.
func (t *Topology) Run(ctx context.Context) error {
	t.nodes.run(ctx)
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()
	t.running.Wait()
	return nil
}

// servicesOf needs a namespace that the cloud relays.
func (t *Topology) servicesOf(namespace string) *services {
	if t.limits.Namespaces() == nil {
		namespace = metav1.NamespaceAll
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.services[namespace]
	if s == nil {
		s = newServices(t.metadataOf("services", namespace), t.nodes, &t.changed)
		t.services[namespace] = s
		if t.ctx.Err() == nil {
			t.running.Go(func() { s.run(t.ctx) })
		}
	}
	return s
}

// AwaitNamespace waits until the rules of a namespace, or of all, are known. It fails with ErrUnknown.
func (t *Topology) AwaitNamespace(ctx context.Context, namespace string) error {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	return t.servicesOf(namespace).awaitList(ctx)
}

// Await waits until an object's rule is known. It fails with ErrUnknown.
func (t *Topology) Await(ctx context.Context, ref Ref) error {
	if ref.service == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	s := t.servicesOf(ref.namespace())
	if err := s.awaitList(ctx); err != nil {
		return err
	}
	return s.awaitService(ctx, ref)
}

// InUse says whether some Service has a rule, or has had one of late.
func (t *Topology) InUse() bool { return t.nodes.known() }

// AwaitUse waits for InUse, which comes before the first rule has an effect.
func (t *Topology) AwaitUse(ctx context.Context) error { return t.nodes.await(ctx) }

// Changed is closed when a rule or a site may have changed.
func (t *Topology) Changed() <-chan struct{} { return t.changed.wait() }

// ruleFor needs Await. A confined object that outlives its Service is not opened to all: each node sees its own endpoints in it.
func (t *Topology) ruleFor(ref Ref) rule {
	if ref.service == "" {
		return rule{}
	}
	s := t.servicesOf(ref.namespace())
	if r, exists := s.ruleFor(ref.service); exists {
		return r
	}
	return rule{confines: ref.stamp.present || s.justDeparted(ref.service)}
}

// Split needs Await. It returns nil for an object that every node sees whole.
func (t *Topology) Split(kind Kind, ref Ref, object []byte) *Split {
	r := t.ruleFor(ref)
	if !r.confines {
		return nil
	}
	s := parse(kind, object)
	s.placement = place(t.nodes.sitesOf(r, s.nodes))
	return s
}

// Outdated says whether Split would now give some node another text than it did. s is what it returned.
func (t *Topology) Outdated(ref Ref, s *Split) bool {
	r := t.ruleFor(ref)
	if s == nil || !r.confines {
		return r.confines != (s != nil)
	}
	return digestOf(t.nodes.sitesOf(r, s.nodes)) != s.placement.digest
}

// Show returns an object as a node may see it. confined is false if that is the object itself.
func (t *Topology) Show(ctx context.Context, kind Kind, object []byte, node string) (shown []byte, confined bool, err error) {
	ref := kind.RefOf(object)
	if err := t.Await(ctx, ref); err != nil {
		return nil, false, err
	}
	s := t.Split(kind, ref, object)
	if s == nil {
		return object, false, nil
	}
	return s.For(s.SiteOf(node)), true, nil
}
