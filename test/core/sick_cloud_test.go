//go:build core

package core

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/site"
)

const undecodable = "k8s:enc:aescbc:v1:lost:0123456789abcdef"

// awaitBrokenCache returns when the apiserver's cache of a resource has given up.
func awaitBrokenCache(s *site.Site, uri string) {
	s.T.Helper()
	s.Until("the apiserver to refuse "+uri, func() bool { return s.Cluster.Get(s.T.Context(), uri).Code != http.StatusOK })
}

func TestForeignSecretThatIsBrokenInTheRelaysNamespaceKeepsNoNodeOut(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, binaries)
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge")
	etcdCall(s, "put", "/registry/secrets/"+s.SystemNamespace()+"/sh.helm.release.v1.other", undecodable)
	s.Crash(cloud.Process)
	s.AwaitOnline(edge)
	s.AwaitLog(cloud, "sh.helm.release.v1.other")
	newcomer := s.Edge(cloud, "newcomer")

	output, err := cloud.Command(t.Context(), "node", "revoke", newcomer.Name)
	if err == nil || !strings.Contains(output+err.Error(), "is revoked, but a join token") {
		t.Errorf("the revocation does not tell of the tokens that it cannot list: %s, %v", output, err)
	}
	s.Until("the revocation to count", func() bool { return !newcomer.Online(t.Context()) })
	s.ExpectNames(edge.API, s.Path("configmaps"), "")
}

func TestBrokenAPIServiceKeepsNoGroupFromBeingHeld(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, binaries)
	edge := s.Edge(s.Cloud(), "edge")
	etcdCall(s, "put", "/registry/apiregistration.k8s.io/apiservices/aaa", undecodable)
	awaitBrokenCache(s, "/apis/apiregistration.k8s.io/v1/apiservices?fieldSelector=metadata.name%3Dv1.apps")
	deployments := "/apis/apps/v1/namespaces/" + s.Namespace + "/deployments"
	s.Get(edge.API, deployments)
	s.Cut(edge)
	s.Get(edge.API, deployments)
}

func TestCloudWaitsOut429AtItsStart(t *testing.T) {
	const retryAfter = 10 * time.Second
	s, g, cloud, edge := newGatedRelay(t)
	var first atomic.Pointer[time.Time]
	var refused atomic.Int32
	g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		if !strings.HasSuffix(r.URL.Path, "/secrets/metarelay-ca") {
			return false
		}
		first.CompareAndSwap(nil, new(time.Now()))
		if time.Since(*first.Load()) >= retryAfter {
			return false
		}
		refused.Add(1)
		w.Header().Set("Retry-After", "10")
		w.WriteHeader(http.StatusTooManyRequests)
		return true
	})
	s.Crash(cloud.Process)
	s.AwaitOnline(edge)
	if refused.Load() != 1 {
		t.Errorf("the cloud has asked %d times within the wait", refused.Load())
	}
}

func TestReadIsForwardedAtOnceWhileReviewsAreThrottled(t *testing.T) {
	t.Parallel()
	for _, reviews := range []string{"/tokenreviews", "/subjectaccessreviews"} {
		t.Run(reviews[1:], func(t *testing.T) {
			s, g, _, edge := newGatedRelay(t)
			s.ConfigMap("a")
			reader, _ := s.Reader("reader", "configmaps")
			var refused atomic.Int32
			g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
				if !strings.HasSuffix(r.URL.Path, reviews) {
					return false
				}
				refused.Add(1)
				w.Header().Set("Retry-After", "20")
				w.WriteHeader(http.StatusTooManyRequests)
				return true
			})
			client := edge.API.As(reader.Token)
			s.ExpectNames(client, s.Path("configmaps"), "a")
			before := refused.Load()
			s.ExpectNames(client, s.Path("configmaps"), "a")
			if before == 0 || refused.Load() != before {
				t.Errorf("%d reviews were refused, and %d more asked within the wait", before, refused.Load()-before)
			}
		})
	}
}
