package cloud

import (
	"context"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/cloud/internal/autonomy"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/fleet"
	"github.com/metarelay/metarelay/cloud/internal/hub"
	"github.com/metarelay/metarelay/cloud/internal/nodelabel"
	"github.com/metarelay/metarelay/cloud/internal/nodestatus"
	"github.com/metarelay/metarelay/cloud/internal/rollout"
	"github.com/metarelay/metarelay/internal/post"
)

// ErrNotConnected means that a message was not sent, as its node is not linked to this replica.
var ErrNotConnected = post.ErrNotConnected

// Controller is a job that a host adds to the cloud. Each function is optional.
type Controller struct {
	// Name is what Config.Controllers switches, and what nodes address their messages to.
	Name string
	// Run runs on every replica, and Lead on one at a time. Each must return when
	// its context ends, and may return nil before. An error stops the relay.
	Run, Lead func(context.Context, *Shared) error
	// Handle gets the messages from this replica's nodes: each node's one at a
	// time and in order, different nodes' concurrently.
	Handle func(context.Context, *Shared, Message)
}

// Message is what a node has sent to a controller.
type Message struct {
	// Node is the name in the node's certificate. The content is only the node's word.
	Node    string
	Content []byte
}

// Shared is what a controller works with. The clients share the relay's connection and rate limit.
type Shared struct {
	RESTConfig *rest.Config
	Client     kubernetes.Interface
	Dynamic    dynamic.Interface

	hub *hub.Hub
}

// Send sends up to 1 MiB to a module on a node, and returns nil when the node has
// taken it. Messages reach the module in the order in which Send returned nil.
// Nothing is kept for a node that is away, and nothing is sent twice.
func (s *Shared) Send(ctx context.Context, node, module string, content []byte) error {
	return s.hub.Send(ctx, node, module, content)
}

// Nodes returns the names of the nodes that are linked to this replica, in order.
func (s *Shared) Nodes() []string { return s.hub.Nodes() }

func (c Controller) with(shared *Shared) controllers.Controller {
	bind := func(job func(context.Context, *Shared) error) controllers.Job {
		if job == nil {
			return nil
		}
		return func(ctx context.Context) error { return job(ctx, shared) }
	}
	bound := controllers.Controller{Run: bind(c.Run), Lead: bind(c.Lead)}
	if c.Handle != nil {
		bound.Handle = func(ctx context.Context, node string, content []byte) {
			c.Handle(ctx, shared, Message{Node: node, Content: content})
		}
	}
	return bound
}

// addControllers adds those with work of their own. The others answer streams, in services.
func (r *replica) addControllers() {
	r.controllers.Add(controllers.TokenCleaner, r.office, controllers.Controller{Lead: r.authority.CleanTokens})
	if r.controllers.Off(controllers.NodeStatus) == nil {
		recorder := nodestatus.NewRecorder(nodestatus.Options{
			Cluster: r.kube, Hub: r.hub, Namespace: r.SystemNamespace, Replica: r.name, LeaseDuration: r.LeaderElectLeaseDuration,
			Settings: nodestatus.Settings{
				JoinCAFile: r.JoinCAFile, ServingSigner: r.ServingSigner, Namespaces: r.Namespaces, Resources: r.Resources, Controllers: r.Controllers,
			},
		})
		r.controllers.Add(controllers.NodeStatus, r.office, controllers.Controller{Run: recorder.Run, Lead: recorder.Lead, Handle: recorder.Handle})
	}
	nodes := fleet.NewNodes(r.kube)
	keeper := &autonomy.Controller{Cluster: r.kube, Nodes: nodes, SystemNamespace: r.SystemNamespace, Namespaces: r.limits.Namespaces()}
	r.controllers.Add(controllers.Autonomy, r.office, controllers.Controller{Lead: keeper.Lead})
	labeller := &nodelabel.Controller{Cluster: r.kube, Nodes: nodes, Authority: r.authority, Namespace: r.SystemNamespace}
	r.controllers.Add(controllers.NodeLabels, r.office, controllers.Controller{Lead: labeller.Lead})
	r.controllers.Add(controllers.EdgeUpgrades, r.office, controllers.Controller{Lead: rollout.New(r.kube, nodes, r.SystemNamespace).Lead})
	shared := &Shared{RESTConfig: r.kube.Config, Client: r.kube.Typed, Dynamic: r.kube.Dynamic, hub: r.hub}
	for _, c := range r.HostControllers {
		r.controllers.Add(c.Name, r.office, c.with(shared))
	}
}
