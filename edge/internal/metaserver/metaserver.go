// Package metaserver is the Kubernetes API as pods on the node see it. It owns HTTP alone: it
// parses requests, has them authorized, asks a source, and streams the answer in the format wanted.
package metaserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/semaphore"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/discovery"
	"github.com/metarelay/metarelay/edge/internal/gate"
	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/nodeca"
	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/edge/internal/openapi"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/header"
	"github.com/metarelay/metarelay/internal/limit"
)

// Options are a server's parts and settings.
type Options struct {
	Source    source.Source
	Upstream  *source.Upstream
	Views     *catalog.Catalog
	Memory    *memory.Budget
	Gate      *gate.Gate
	Discovery *discovery.Cache
	OpenAPI   *openapi.Cache
	Uplink    *uplink.Uplink
	// Kubelet is nil unless one is behind the edge.
	Kubelet *Kubelet
	// LastOnline is when the node last heard from the cloud before it started.
	LastOnline                      time.Time
	MaxWatches, MaxWatchesPerCaller int
	Registry                        prometheus.Registerer
}

// Server holds what requests share.
type Server struct {
	Options
	watches *limit.Slots
	// kubeletWatches are apart, so that no pod can use them up.
	kubeletWatches *limit.Slots
	answering      *limit.Turns
	schemas        *schemaTurns
	compressors    *semaphore.Weighted
	refusals       *prometheus.CounterVec
	answers        *prometheus.CounterVec
	refusalLog     refusalLog
	// Strangers have a budget of their own, so that they cannot use up the callers', and the callers cannot use up the kubelet's.
	bodyBytes, strangerBodyBytes, kubeletBodyBytes atomic.Int64
}

// New returns a server.
func New(options Options) *Server {
	with := promauto.With(options.Registry)
	watches := limit.NewSlots("watches open", options.MaxWatches, "--max-watches", options.MaxWatchesPerCaller, "--max-watches-per-caller")
	kubeletWatches := limit.NewSlots("watches open", maxKubeletWatches, "", maxKubeletWatches, "")
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "metarelay_edge_watchers", Help: "Open watches."}, func() float64 {
		return float64(watches.Taken() + kubeletWatches.Taken())
	})
	s := &Server{
		Options: options, refusalLog: newRefusalLog(),
		watches: watches, kubeletWatches: kubeletWatches, answering: limit.NewTurns(maxAnswers, maxAnswersEach), schemas: newSchemaTurns(), compressors: semaphore.NewWeighted(gzipsAtOnce),
		refusals: with.NewCounterVec(prometheus.CounterOpts{
			Name: "metarelay_edge_refusals_total", Help: "Requests that the node itself refused, by status code.",
		}, []string{"code"}),
		answers: with.NewCounterVec(prometheus.CounterOpts{
			Name: "metarelay_edge_answers_total", Help: "Requests answered, by where the answer came from.",
		}, []string{"source"}),
	}
	// A series that appears with its first count hides that count from rate().
	for _, code := range []string{"401", "403", "413", "429", "503"} {
		s.refusals.WithLabelValues(code)
	}
	s.answers.WithLabelValues("node")
	s.answers.WithLabelValues("apiserver")
	return s
}

// Secure is the handler for callers with bearer tokens, and for the kubelet. The server must take a client certificate from nobody else.
func (s *Server) Secure() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := &call{Server: s, w: w, r: r}
		if err := c.identify(); err != nil {
			c.fail(err)
			return
		}
		c.serve()
	})
}

// identify finds the credential. As at the apiserver, a client certificate goes before a token.
func (c *call) identify() error {
	if c.Kubelet != nil && len(c.r.TLS.PeerCertificates) > 0 {
		c.Kubelet.Pods.KubeletCalled()
		c.credential = nodeclient.Kubelet
		if c.impersonates() {
			return status(http.StatusForbidden, metav1.StatusReasonForbidden, "a kubelet may not impersonate")
		}
		return nil
	}
	token, err := header.Token(c.r.Header)
	if err != nil {
		return apierrors.NewUnauthorized("Unauthorized: " + err.Error())
	}
	c.credential = authn.Credential{Token: token}
	// The offline rules know a token of the node's as it is.
	inOutage := func() bool { return c.Gate.Outage() != nil }
	if inOutage() {
		return nil
	}
	if err := c.exchange(); err != nil && !inOutage() {
		return err
	}
	return nil
}

// exchange replaces a token that the node has signed, which the apiserver would not take.
func (c *call) exchange() (err error) {
	c.credential, err = c.Gate.Exchange(c.ctx(), c.credential)
	if _, denied := errors.AsType[*gate.Denied](err); denied {
		return apierrors.NewUnauthorized("Unauthorized")
	}
	if err != nil {
		// Whatever the apiserver has said was about the node's request, not the caller's.
		return apierrors.NewServiceUnavailable("metarelay did not send this request: " + err.Error())
	}
	return nil
}

// Plain is the handler that acts as the node.
func (s *Server) Plain() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := &call{Server: s, w: w, r: r, credential: authn.Credential{AsNode: true}}
		// A web page can make a browser on the node call loopback, but not without one of these signs.
		host, _, err := net.SplitHostPort(r.Host)
		if err != nil {
			host = strings.Trim(r.Host, "[]")
		}
		switch {
		case !strings.EqualFold(host, "localhost") && !net.ParseIP(host).IsLoopback():
			c.fail(status(http.StatusForbidden, metav1.StatusReasonForbidden, fmt.Sprintf("the plain endpoint answers to loopback only, not to host %q", r.Host)))
		case r.Header.Get("Origin") != "" && !ownOrigin(r):
			c.fail(status(http.StatusForbidden, metav1.StatusReasonForbidden, "the plain endpoint does not answer web pages"))
		case c.impersonates():
			c.fail(status(http.StatusForbidden, metav1.StatusReasonForbidden, "the plain endpoint acts as the node, which may not impersonate"))
		default:
			c.serve()
		}
	})
}

// ownOrigin is true for a WebSocket whose Origin is the endpoint itself. A watch needs
// an Origin, and that is the one which clients give when they are no web page.
func ownOrigin(r *http.Request) bool {
	return header.IsWebSocket(r.Header) && strings.TrimSuffix(r.Header.Get("Origin"), "/") == "http://"+r.Host
}

// call is one request.
type call struct {
	*Server
	w          http.ResponseWriter
	r          *http.Request
	credential authn.Credential
	info       *request.RequestInfo
	// user is set once the caller is known.
	user string
	// upload is set once the request's body streams to the apiserver.
	upload *upload
}

func (c *call) ctx() context.Context { return c.r.Context() }

func (c *call) impersonates() bool {
	for name := range c.r.Header {
		if strings.HasPrefix(name, "Impersonate-") {
			return true
		}
	}
	return false
}

func (c *call) serve() {
	defer c.endUpload()
	c.w.Header().Set("Cache-Control", "no-cache, private")
	var err error
	if c.info, err = source.RequestInfo.NewRequestInfo(c.r); err != nil {
		c.fail(apierrors.NewInternalError(fmt.Errorf("failed to create RequestInfo: %w", err)))
		return
	}
	reads := c.r.Method == http.MethodGet
	switch {
	case headerSize(c.r) > maxHeader:
		err = apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("the limit for the URI and the headers is %d", maxHeader))
	case (reads || c.r.Method == http.MethodHead) && isHealthPath(c.r.URL.Path):
		c.health()
	case reads && c.credential.Kubelet && c.r.URL.Path == nodeca.PreparedPath:
		err = c.prepared()
	case c.impersonates() && reads:
		err = c.forward(nil)
	case !reads:
		err = c.write()
	case !c.info.IsResourceRequest:
		err = c.document()
	case c.credential == authn.Credential{}:
		// What an anonymous caller may do is the apiserver's to say.
		err = c.forward(apierrors.NewUnauthorized("Unauthorized"))
	case c.info.Subresource != "" || c.info.Verb == "proxy" || c.readsKubeletLease():
		err = c.forward(nil)
	default:
		err = c.read()
	}
	if errors.Is(err, gate.ErrUndecided) {
		err = c.forward(err)
	}
	if err != nil {
		c.fail(err)
	}
}

func isHealthPath(path string) bool {
	return path == "/healthz" || path == "/livez" || path == "/readyz"
}

// health speaks of the node, not of the apiserver: an agent that waits for it must start offline too.
func (c *call) health() {
	c.w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	c.w.Header().Set("X-Content-Type-Options", "nosniff")
	if c.r.URL.Query().Has("verbose") {
		fmt.Fprintf(c.w, "[+]ping ok\n%s check passed\n", c.r.URL.Path[1:])
		return
	}
	fmt.Fprint(c.w, "ok")
}
