// Package hub is the cloud's end of the links. It admits nodes, passes their
// frames up the bus, and gives each a bounded queue for what comes down.
package hub

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/coder/websocket"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"
	"k8s.io/utils/lru"

	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/header"
	"github.com/metarelay/metarelay/internal/limit"
	"github.com/metarelay/metarelay/internal/link"
	"github.com/metarelay/metarelay/internal/post"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/messagelayer"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const maxHeaderBytes = 16 << 10

const features = protocol.FeatureTunnels + "," + protocol.FeatureChannels + "," + protocol.FeatureResume

var errReplaced = errors.New("the node connected again")

// Options are a hub's parts.
type Options struct {
	Authority *authority.Authority
	// Controller gets the frames of streams, and Office the messages for named controllers.
	Controller *messagelayer.Inbox[exchange.Upstream]
	Office     *post.Office
	// Greeting returns the notices that each connection begins with. It must not block.
	Greeting func() []protocol.Frame
	// Signature returns that of a grant's body, for a node. It must not block.
	Signature func(node string, body []byte) []byte
	// Able says why the cloud cannot serve, for a node's `check`. It must not block.
	Able     func() error
	Refused  func(protocol.Reason)
	Registry prometheus.Registerer
}

// Hub holds the nodes' sessions.
type Hub struct {
	// Fixed once it runs.
	Options
	count           func(received, sent int)
	dropped         func(link.DropReason)
	changed         func(node string)
	linkedElsewhere func(node string, newcomer Machine) bool
	rivals          *lru.Cache
	flood           flood
	joins           *limit.PerClient

	mu          sync.RWMutex
	sessions    map[uint64]*session
	byNode      map[string]*session
	lastSession uint64
	// closed admits no more sessions.
	closed  bool
	running sync.WaitGroup
}

// New returns a hub with no nodes.
func New(options Options) *Hub {
	h := &Hub{
		Options: options, changed: func(string) {}, joins: limit.NewPerClient(joinRate, joinBurst),
		linkedElsewhere: func(string, Machine) bool { return false }, rivals: lru.New(maxRivals),
		flood: newFlood(), sessions: map[uint64]*session{}, byNode: map[string]*session{},
	}
	h.registerMetrics(options.Registry)
	return h
}

// Run serves nodes until ctx ends.
func (h *Hub) Run(ctx context.Context, l net.Listener) error {
	mux := http.NewServeMux()
	mux.HandleFunc("POST "+protocol.JoinPath, h.join)
	mux.HandleFunc("POST "+protocol.JoinCheckPath, h.checkJoin)
	mux.HandleFunc("GET "+protocol.LinkPath, func(w http.ResponseWriter, r *http.Request) { h.connect(ctx, w, r) })
	var http1 http.Protocols
	http1.SetHTTP1(true)
	err := serve.HTTP(ctx, &http.Server{
		Handler: mux, MaxHeaderBytes: maxHeaderBytes, Protocols: &http1,
		// The certificate is verified in connect, where a refusal can give its reason.
		TLSConfig: &tls.Config{MinVersion: tls.VersionTLS13, GetCertificate: h.Authority.ServingCertificate, ClientAuth: tls.RequestClientCert, SessionTicketsDisabled: true},
	}, l)
	h.mu.Lock()
	h.closed = true
	for _, s := range h.sessions {
		s.stop(context.Canceled)
	}
	h.mu.Unlock()
	h.running.Wait()
	return err
}

type flush struct {
	conn   *link.Conn
	within time.Duration
}

// Deliver takes a message from the hub's inbox. It never waits for a node.
func (h *Hub) Deliver(d exchange.Delivery) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	if d.Everyone {
		for _, s := range h.sessions {
			s.notify(d.Frame)
		}
	}
	var wait time.Duration
	switch {
	case d.Idle:
		wait = protocol.HeartbeatInterval
	case h.flood.gathers(time.Now(), len(d.To)):
		wait = gatherTime
	}
	// A node's streams all have the frame before any is sent, so that it can cross once.
	flushes := make([]flush, 0, len(d.To))
	for _, to := range d.To {
		if s := h.sessions[to.Session]; s != nil {
			flushes = append(flushes, flush{s.conn, max(wait, s.queue(to.Stream, &d))})
		}
	}
	for _, f := range flushes {
		f.conn.Flush(f.within)
	}
}

func (h *Hub) connect(ctx context.Context, w http.ResponseWriter, r *http.Request) {
	if err := h.Admitting(); err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	if len(r.TLS.PeerCertificates) == 0 {
		h.refuse(w, r, "", authority.Denial("a node needs a certificate: join first"))
		return
	}
	cert := r.TLS.PeerCertificates[0]
	limited, cancel := context.WithTimeout(r.Context(), cluster.Timeout)
	defer cancel()
	node, pin := cert.Subject.CommonName, protocol.Pin(cert)
	machine := Machine{Instance: fmt.Sprintf("%.32s", r.Header.Get(protocol.InstanceHeader)), Address: r.RemoteAddr}
	if err := h.Authority.Admit(limited, cert); err != nil {
		if errors.Is(err, authority.ErrDisplaced) {
			h.noteDisplaced(node, pin, machine)
		}
		h.refuse(w, r, node, err)
		return
	}
	offered := strings.Fields(strings.ReplaceAll(r.Header.Get("Sec-WebSocket-Protocol"), ",", " "))
	if !slices.Contains(offered, protocol.Subprotocol) {
		if err := h.Able(); err != nil {
			w.Header().Set(protocol.UnableHeader, err.Error())
		}
		http.Error(w, fmt.Sprintf("this cloud speaks %s and the node %q: upgrade the older one", protocol.Subprotocol, offered), http.StatusUpgradeRequired)
		return
	}
	if !h.contest(node, pin, machine) {
		h.noteRival(node, machine)
		http.Error(w, errNameInUse.Error(), http.StatusConflict)
		return
	}
	w.Header().Set(protocol.FeaturesHeader, features)
	ws, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{protocol.Subprotocol}})
	if err != nil {
		return // Accept has answered
	}
	h.start(ctx, cert, ws, machine, slices.Contains(header.List(r.Header, protocol.FeaturesHeader), protocol.FeatureRepeats))
}

// start runs a session in a goroutine of its own, which frees the request and the stack that the handshake grew.
func (h *Hub) start(ctx context.Context, cert *x509.Certificate, ws *websocket.Conn, machine Machine, repeats bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		_ = ws.CloseNow() // the node will try again
		return
	}
	h.lastSession++
	node := cert.Subject.CommonName
	s := newSession(h, h.lastSession, cert, ws, machine, repeats)
	ctx, s.stop = context.WithCancelCause(ctx)
	s.review = time.AfterFunc(time.Hour, func() { s.checkStanding(ctx) })
	// Now that a Recheck finds the session, one that came since it was admitted is made up for.
	s.review.Reset(0)
	switch old := h.byNode[node]; {
	case old == nil:
	case old.yieldsTo(protocol.Pin(cert), machine):
		old.stop(errReplaced)
	default:
		h.running.Go(func() { h.settle(old, machine) })
	}
	h.sessions[s.id], h.byNode[node] = s, s
	for _, notice := range h.Greeting() {
		s.notify(protocol.Encode(notice))
	}
	h.running.Go(func() {
		klog.V(1).InfoS("A node connected", "node", node, "address", machine.Address)
		h.changed(node)
		err := s.run(ctx)
		s.stop(err)
		s.review.Stop()
		klog.V(1).InfoS("A node disconnected", "node", node, "cause", err)
		h.dropped(dropReason(err))
		defer h.changed(node)
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.sessions, s.id)
		if h.byNode[node] == s {
			delete(h.byNode, node)
		}
	})
}
