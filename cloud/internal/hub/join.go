package hub

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	maxJoinBody = 16 << 10
	joinTimeout = 30 * time.Second
	// Each address may make this many attempts a second without a valid credential. A
	// fleet behind one address is not held up, as valid ones are not counted.
	joinRate, joinBurst = 1, 20
)

func (h *Hub) join(w http.ResponseWriter, r *http.Request) {
	credential, request, ok := h.readJoin(w, r)
	if !ok {
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), cluster.Timeout)
	defer cancel()
	cert, err := h.Authority.Join(ctx, credential, request)
	if err != nil {
		h.refuse(w, r, request.Node, err)
		return
	}
	klog.InfoS("A node joined", "node", request.Node, "address", r.RemoteAddr, "with", credential.Kind())
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(protocol.JoinResponse{Certificate: cert}) // a node that misses it joins again
}

func (h *Hub) checkJoin(w http.ResponseWriter, r *http.Request) {
	credential, request, ok := h.readJoin(w, r)
	if !ok {
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), cluster.Timeout)
	defer cancel()
	if err := h.Authority.CheckJoin(ctx, credential, request); err != nil {
		h.refuse(w, r, request.Node, err)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

// readJoin has answered if it returns false.
func (h *Hub) readJoin(w http.ResponseWriter, r *http.Request) (credential authority.Credential, request protocol.JoinRequest, ok bool) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(joinTimeout)) // HTTP/1 supports it
	credential = h.credentialOf(r)
	if host, _, _ := net.SplitHostPort(r.RemoteAddr); !credential.LooksValid() && !h.joins.For(host).Allow() { // it has a port
		klog.V(1).InfoS("Refused a node", "address", r.RemoteAddr, "reason", "too many attempts to join")
		h.Refused(exchange.RefusedRate)
		w.Header().Set("Retry-After", "1")
		http.Error(w, "too many attempts to join from this address", http.StatusTooManyRequests)
		return nil, request, false
	}
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxJoinBody)).Decode(&request); err != nil {
		code := http.StatusBadRequest
		if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
			code = http.StatusRequestEntityTooLarge
		}
		http.Error(w, "the join request is not valid: "+err.Error(), code)
		return nil, request, false
	}
	return credential, request, true
}

func (h *Hub) credentialOf(r *http.Request) authority.Credential {
	token := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	if chain := r.TLS.PeerCertificates; token == "" && len(chain) > 0 {
		return h.Authority.ByCertificate(chain)
	}
	return h.Authority.ByToken(token)
}

// refuse answers 401 to what is final, and 503 to what is not.
func (h *Hub) refuse(w http.ResponseWriter, r *http.Request, node string, err error) {
	klog.InfoS("Refused a node", "node", node, "address", r.RemoteAddr, "path", r.URL.Path, "reason", err.Error())
	if denial, ok := errors.AsType[authority.Denial](err); ok {
		h.Refused(exchange.RefusedNode)
		http.Error(w, string(denial), http.StatusUnauthorized)
		return
	}
	h.Refused(protocol.Unavailable)
	http.Error(w, "the cloud cannot check this now; its log says why", http.StatusServiceUnavailable)
}
