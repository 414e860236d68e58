// Package asnode lets the cloud call the apiserver as a node, for the kubelet behind that node's edge.
//
// It does so with a client certificate from the kubelets' own signer, which signs for nodes and for nobody else.
// A cloud that may impersonate the node needs none.
package asnode

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"k8s.io/klog/v2"
	"k8s.io/utils/lru"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

const (
	// maxNodes bounds the credentials in memory. Beyond it, the longest unused is read again when it is needed.
	maxNodes = 16384
	// retryAfter follows an attempt that failed, and replaceAfter a certificate that the apiserver has refused.
	retryAfter, replaceAfter = 5 * time.Second, time.Minute
	// impersonationFor is how long the apiserver's word counts that the cloud may impersonate a node, unless it refuses that first.
	impersonationFor = 6 * time.Hour
	// attemptTimeout leaves the signer time for a whole fleet that asks at once.
	attemptTimeout = 10 * time.Minute
)

var errPending = errors.New("the cluster's signer has not yet signed this node's client certificate")

// credential is one way to act as one node. It never changes.
type credential struct {
	// transport is nil if the cloud impersonates the node.
	transport http.RoundTripper
	// serial tells a certificate from its successors.
	serial           string
	renewAt, expires time.Time
}

// node is what is known of how to act as one.
type node struct {
	// current is nil until there is one. problem is why the last attempt failed.
	current *credential
	problem error
	// attempt is closed when the one under way ends, and nil if there is none.
	attempt     chan struct{}
	nextAttempt time.Time
	// refused is the serial of a certificate that the apiserver does not take.
	refused string
}

// Nodes holds the nodes' credentials.
type Nodes struct {
	// Fixed.
	cluster *cluster.Cluster
	issuer  *issuer
	ctx     context.Context
	stop    context.CancelFunc

	mu       sync.Mutex
	byName   *lru.Cache
	attempts sync.WaitGroup
}

// New returns it. The certificates are kept in Secrets of a namespace, so that a node which comes from another replica needs no new one.
func New(c *cluster.Cluster, namespace string) *Nodes {
	n := &Nodes{cluster: c, issuer: newIssuer(c, namespace), byName: lru.New(maxNodes)}
	n.ctx, n.stop = context.WithCancel(cluster.Quiet(context.Background()))
	return n
}

// Run waits for ctx to end, and then for the attempts under way.
func (n *Nodes) Run(ctx context.Context) error {
	<-ctx.Done()
	n.mu.Lock()
	n.stop()
	n.mu.Unlock()
	n.attempts.Wait()
	return nil
}

// Transport returns one that has a node's certificate, or nil if the cloud is to impersonate the node.
func (n *Nodes) Transport(ctx context.Context, name string) (http.RoundTripper, error) {
	current, attempt, err := n.look(name)
	if current == nil && attempt != nil {
		select {
		case <-attempt:
			current, _, err = n.look(name)
		case <-time.After(cluster.Timeout):
		case <-ctx.Done():
		}
	}
	if current == nil {
		return nil, err
	}
	return current.transport, nil
}

// Refused hears that the apiserver has not taken a transport's credential, as after its CA was replaced. With nil, it has refused to let the cloud impersonate.
func (n *Nodes) Refused(name string, transport http.RoundTripper) {
	n.mu.Lock()
	defer n.mu.Unlock()
	of := n.node(name)
	if of.current == nil || of.current.transport != transport {
		return
	}
	// A second refusal in a row will hardly be mended by a third certificate.
	if of.refused != "" {
		of.nextAttempt = time.Now().Add(replaceAfter)
	}
	of.refused = of.current.serial
	of.current = nil
	of.problem = errors.New("the apiserver does not take the cloud's credential for this node")
}

// node needs mu held.
func (n *Nodes) node(name string) *node {
	cached, _ := n.byName.Get(name)
	of, found := cached.(*node)
	if !found {
		of = &node{problem: errPending}
		n.byName.Add(name, of)
	}
	return of
}

// look returns a node's credential or why it has none. It begins an attempt if one is due.
func (n *Nodes) look(name string) (*credential, <-chan struct{}, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	of, now := n.node(name), time.Now()
	if of.current != nil && now.After(of.current.expires) {
		of.current = nil
	}
	due := of.current == nil || now.After(of.current.renewAt)
	if due && of.attempt == nil && now.After(of.nextAttempt) && n.ctx.Err() == nil {
		of.attempt = make(chan struct{})
		refused := of.refused
		n.attempts.Go(func() { n.renew(name, of, refused) })
	}
	return of.current, of.attempt, of.problem
}

func (n *Nodes) renew(name string, of *node, refused string) {
	ctx, cancel := context.WithTimeout(n.ctx, attemptTimeout)
	defer cancel()
	next, err := n.obtain(ctx, name, refused)
	n.mu.Lock()
	defer n.mu.Unlock()
	close(of.attempt)
	of.attempt = nil
	if err == nil {
		of.current, of.problem = next, errPending
		return
	}
	if err.Error() != of.problem.Error() && n.ctx.Err() == nil {
		klog.ErrorS(err, "Cannot act as a node, for its kubelet", "node", name)
	}
	of.problem, of.nextAttempt = err, time.Now().Add(retryAfter)
}

func (n *Nodes) obtain(ctx context.Context, name, refused string) (*credential, error) {
	impersonates, err := mayImpersonate(ctx, n.cluster, name)
	if err != nil {
		return nil, fmt.Errorf("cannot ask for the cloud's own rights: %w", err)
	}
	if impersonates {
		return &credential{renewAt: time.Now().Add(impersonationFor), expires: time.Now().Add(2 * impersonationFor)}, nil
	}
	pair, err := n.issuer.certificate(ctx, name, refused)
	if err != nil {
		return nil, err
	}
	transport, err := transportWith(n.cluster.Config, pair)
	return &credential{transport: transport, serial: serialOf(pair), renewAt: halfLife(pair.Leaf), expires: pair.Leaf.NotAfter}, err
}
