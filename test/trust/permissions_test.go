package trust

import (
	"net/http"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func awaitReadiness(s *site.Site, cloud *relay.Cloud, code int, text string) {
	s.T.Helper()
	s.Eventually("/readyz to say "+text, func() error {
		ready := cloud.Admin.Get(s.T.Context(), "/readyz")
		return site.Expect(ready.Code == code && strings.Contains(string(ready.Body), text), "it says %s", ready)
	})
}

func TestCloudIsReadyOnlyWhileItCanServeAndNamesEachRightThatItLacks(t *testing.T) {
	s := newSite(t)
	account := s.Account("cloud")
	cloud := s.NewCloud(s.Plane.Kubeconfig, "--service-account="+s.Namespace+"/cloud", "--system-namespace="+s.Namespace)
	s.Must(cloud.Launch())
	if code := cloud.Wait(site.Patience); code != 1 || !strings.Contains(cloud.Output(), "create tokenreviews") || !strings.Contains(cloud.Output(), "list secrets in "+s.Namespace) {
		t.Errorf("without any right it exits with %d:\n%s", code, cloud.Output())
	}

	s.Allow(account.User, false, site.Rule("", "secrets", "*"))
	s.Allow(account.User, true, site.Rule("authorization.k8s.io", "subjectaccessreviews", "create"))
	s.AwaitCode(s.Cluster.As(account.Token), s.Path("secrets"), http.StatusOK)
	s.Must(cloud.Launch())
	const reviews = "may not create tokenreviews.authentication.k8s.io, so"
	awaitReadiness(s, cloud, http.StatusServiceUnavailable, reviews)
	s.AwaitLog(cloud, `lacking="create tokenreviews.authentication.k8s.io"`)

	binding := s.Allow(account.User, true, site.Rule("authentication.k8s.io", "tokenreviews", "create"))
	awaitReadiness(s, cloud, http.StatusOK, "patch leases.coordination.k8s.io in "+s.Namespace)
	s.Delete(binding)
	awaitReadiness(s, cloud, http.StatusServiceUnavailable, reviews)
	s.Delete(s.Path("serviceaccounts/cloud"))
	awaitReadiness(s, cloud, http.StatusServiceUnavailable, "does not take the cloud's credential")
}
