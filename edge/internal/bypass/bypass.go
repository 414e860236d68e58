// Package bypass gets the link past a kube-proxy that has claimed the cloud's address for a Service. It
// does that with a load balancer's address, and sends the link to pods that a node behind NAT has no route to.
//
// An overlay hides the address only from a kube-proxy that is behind the edge, and a node must connect before that.
package bypass

import (
	"context"
	"net/http/httptrace"
	"net/netip"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"
)

// Bypass is for one of the cloud's addresses. It tries the other way after each attempt that has failed,
// since that address may be one that only kube-proxy can reach.
type Bypass struct {
	// open keeps new connections to an address from being redirected, until shut is called.
	open func(to netip.AddrPort) (shut func(), err error)
	once rate.Sometimes
	// next says whether the next attempt takes it.
	next atomic.Bool
}

// New returns one that the first attempt does not take.
func New() *Bypass { return &Bypass{open: open, once: rate.Sometimes{First: 1}} }

// Trace returns the context for one attempt to connect, which lasts as long as ctx. A dial may go on for minutes after that.
func (b *Bypass) Trace(ctx context.Context) context.Context {
	a := &attempt{Bypass: b, takes: b.next.Load(), shuts: map[string]func(){}}
	b.next.Store(!a.takes)
	context.AfterFunc(ctx, a.end)
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{ConnectStart: a.start, ConnectDone: a.done})
}

// attempt may dial several addresses at once.
type attempt struct {
	*Bypass
	takes bool

	mu sync.Mutex
	// shuts is nil once the attempt has ended.
	shuts map[string]func()
}

func (a *attempt) start(_, to string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	address, err := netip.ParseAddrPort(to)
	if err != nil || !a.takes || address.Addr().IsLoopback() || a.shuts == nil || a.shuts[to] != nil {
		return
	}
	shut, err := a.open(address)
	if err != nil {
		a.once.Do(func() {
			klog.InfoS("Cannot keep kube-proxy from redirecting the link, should it do that", "cause", err.Error())
		})
		return
	}
	a.shuts[to] = shut
}

func (a *attempt) done(_, _ string, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err == nil && a.shuts != nil {
		a.next.Store(a.takes)
	}
}

func (a *attempt) end() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, shut := range a.shuts {
		shut()
	}
	a.shuts = nil
}
