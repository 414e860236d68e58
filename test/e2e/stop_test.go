package e2e

import (
	"bytes"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

// ownCall picks calls of the cloud's by their method, and by a part of their path or body.
type ownCall struct{ method, part string }

var (
	leaderLookup   = ownCall{http.MethodGet, "metarelay-leader"}
	leaderClaim    = ownCall{http.MethodPost, "metarelay-leader"}
	leaderRenewal  = ownCall{http.MethodPut, "metarelay-leader"}
	replicaRenewal = ownCall{http.MethodPatch, "metarelay-replica-"}
)

// answer stands in for the apiserver, and calls arrived once the cloud has all that it will get.
type answer func(w http.ResponseWriter, r *http.Request, arrived func())

func noAnswer(_ http.ResponseWriter, r *http.Request, arrived func()) {
	arrived()
	<-r.Context().Done()
}

// halfAnAnswer writes more than HTTP/2's window, which only a client that reads the body lets through.
func halfAnAnswer(w http.ResponseWriter, r *http.Request, arrived func()) {
	w.Header().Set("Content-Type", "application/json")
	if _, err := w.Write(bytes.Repeat([]byte(" "), 5<<20)); err == nil {
		noAnswer(w, r, arrived)
	}
}

func serverError(w http.ResponseWriter, _ *http.Request, arrived func()) {
	w.WriteHeader(http.StatusInternalServerError)
	arrived()
}

// intercept returns the kubeconfig of a proxy to the cluster, which gives one kind of call another answer.
func intercept(s *site.Site, call ownCall, instead answer) (kubeconfig string, arrived func() bool) {
	cluster, err := url.Parse(s.Cluster.URL)
	s.Must(err)
	proxy := httputil.NewSingleHostReverseProxy(cluster)
	proxy.Transport, proxy.FlushInterval, proxy.ErrorLog = s.Cluster.HTTP.Transport, -1, log.New(io.Discard, "", 0)
	var seen atomic.Bool
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // the apiserver refuses a part of one
		if r.Method == call.method && strings.Contains(r.URL.Path+string(body), call.part) {
			instead(w, r, func() { seen.Store(true) })
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		proxy.ServeHTTP(w, r)
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	s.T.Cleanup(server.Close)
	return s.Kubeconfig("intercepted", api.New(server.URL, s.Cluster.Token)), seen.Load
}

// complaints returns the lines of a log that are more than information.
func complaints(output string) (lines []string) {
	for line := range strings.Lines(output) {
		if line[0] != 'I' {
			lines = append(lines, line)
		}
	}
	return lines
}

func TestLeaseCallThatTheStopCancelsIsNoError(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		call    ownCall
		instead answer
	}{
		"a look at the leader's Lease":      {leaderLookup, noAnswer},
		"a claim of the leader's Lease":     {leaderClaim, noAnswer},
		"a leader's renewal":                {leaderRenewal, noAnswer},
		"a leader's renewal half answered":  {leaderRenewal, halfAnAnswer},
		"a replica's renewal half answered": {replicaRenewal, halfAnAnswer},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			kubeconfig, inFlight := intercept(s, c.call, c.instead)
			// A stop that waited for a Lease's deadline would outlast Stop's patience.
			cloud := s.CloudAs(kubeconfig, "--leader-elect-lease-duration=10m", "--leader-elect-renew-deadline=5m", "--drain-time=0")
			s.Until("the call to be in flight", inFlight)
			s.Must(cloud.Stop())
			if lines := complaints(cloud.Output()); len(lines) > 0 {
				t.Errorf("a clean stop logged %q", lines)
			}
			if (c.call == leaderLookup || c.call == leaderClaim) && strings.Contains(cloud.Output(), "This replica leads") {
				t.Error("the replica led without the Lease")
			}
		})
	}
}

func TestLeaseThatCannotBeRenewedIsLoggedAsAnError(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		call    ownCall
		instead answer
		want    string
	}{
		"the leader's is refused":     {leaderRenewal, serverError, "metarelay-leader"},
		"the leader's times out":      {leaderRenewal, noAnswer, "deadline"},
		"a replica's is never ending": {replicaRenewal, halfAnAnswer, "Cannot renew this replica's Lease"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			kubeconfig, _ := intercept(s, c.call, c.instead)
			cloud := s.CloudAs(kubeconfig, site.QuickElection...)
			s.Until("an error that says "+c.want, func() bool { return strings.Contains(strings.Join(complaints(cloud.Output()), ""), c.want) })
		})
	}
}

func TestCallForANodeThatTheStopCancelsIsNoError(t *testing.T) {
	t.Parallel()
	for name, call := range map[string]ownCall{
		"its record":              {http.MethodPost, "metarelay.io/status"},
		"its certificate request": {http.MethodPost, "/certificatesigningrequests"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			kubeconfig, inFlight := intercept(s, call, halfAnAnswer)
			cloud := s.CloudAs(kubeconfig, "--drain-time=0")
			s.Edge(cloud, "edge")
			s.Until("the call to be in flight", inFlight)
			s.Must(cloud.Stop())
			if lines := complaints(cloud.Output()); len(lines) > 0 {
				t.Errorf("a clean stop logged %q", lines)
			}
		})
	}
}
