//go:build linux && node

package kubelet

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/test/internal/site"
)

const whoAmI = "/apis/authentication.k8s.io/v1/selfsubjectreviews"

// cloudWith returns the kubeconfig of a cloud that may read all, keep its own state, and impersonate nobody.
func cloudWith(s *site.Site, rules ...string) string {
	account := s.Account("cloud")
	s.Allow(account.User, true, append(rules, site.Rule("*", "*", site.ReadAll), site.Rule(",coordination.k8s.io", "secrets,namespaces,leases", "create,update,patch"),
		site.Rule("authentication.k8s.io,authorization.k8s.io", "*", "create"))...)
	s.AwaitCode(s.Cluster.As(account.Token), s.Path("secrets"), http.StatusOK)
	return s.Kubeconfig("cloud", s.Cluster.As(account.Token))
}

var signingRules = []string{
	site.Rule("certificates.k8s.io", "certificatesigningrequests,certificatesigningrequests/approval", "create,update,delete"),
	site.Rule("certificates.k8s.io", "signers", "approve", "kubernetes.io/kube-apiserver-client-kubelet"),
}

func TestKubeletHasTheNodesRightsAndNoMore(t *testing.T) {
	s := newSite(t)
	cloud, ctx := s.CloudAs(cloudWith(s, signingRules...)), t.Context()
	a, b := startNode(s, cloud, "a"), startNode(s, cloud, "b")
	if user := s.Do(a.kubelet, http.MethodPost, whoAmI, "{}").Get("status.userInfo"); user.Get("username").Str != "system:node:"+a.Name ||
		user.Get("groups").Raw != `["system:nodes","system:authenticated"]` && len(user.Get("groups").Array()) != 2 {
		t.Errorf("the kubelet is %s", user)
	}
	if info, err := os.Stat(a.kubeconfig); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the kubeconfig is %v, %v", info, err)
	}
	s.Secret("of-b")
	account := s.Account("till")
	uid := b.pod("of-b", "", `"serviceAccountName":"till","volumes":[{"name":"v","secret":{"secretName":"of-b"}}],`)
	s.AwaitCode(b.kubelet, s.Path("secrets/of-b"), http.StatusOK)
	s.Must(b.report("of-b", "10.0.0.1", true).Err())
	for _, uri := range []string{s.Path("secrets/of-b"), s.Path("pods/of-b"), b.podsPath(), "/api/v1/pods", s.Path("secrets"), "/api/v1/nodes/" + b.Name} {
		s.ExpectStatus(a.kubelet.Get(ctx, uri), http.StatusForbidden)
	}
	s.ExpectStatus(a.report("of-b", "10.0.0.2", true), http.StatusForbidden)
	s.ExpectStatus(a.token(account.Name, "of-b", uid, ""), http.StatusForbidden)
	s.ExpectStatus(a.kubelet.Do(ctx, http.MethodPatch, "/api/v1/nodes/"+a.Name, `{"metadata":{"labels":{"node-restriction.kubernetes.io/x":"y"}}}`), http.StatusForbidden)
	s.ExpectStatus(a.kubelet.With("Impersonate-User", "admin").Get(ctx, s.Path("secrets")), http.StatusForbidden)
	// Any process on the node can call the plain endpoint.
	s.ExpectStatus(a.Plain.Do(ctx, http.MethodPatch, "/api/v1/nodes/"+a.Name, `{"metadata":{"labels":{"x":"y"}}}`), http.StatusForbidden, "impersonate")

	// Another replica needs no new certificate.
	secrets := "/api/v1/namespaces/" + s.SystemNamespace() + "/secrets?fieldSelector=type%3Dkubernetes.io/tls"
	before := s.Get(s.Cluster, secrets).Get("items")
	s.Crash(cloud.Process)
	s.Eventually("a write", func() error { return b.report("of-b", "10.0.0.3", true).Err() })
	if after := s.Get(s.Cluster, secrets).Get("items"); after.Raw != before.Raw || strings.Count(after.Get("#.metadata.name").Raw, "metarelay-kubelet-") != 2 {
		t.Errorf("the certificates were %s, and are %s", before.Get("#.metadata.resourceVersion"), after.Get("#.metadata.resourceVersion"))
	}
}

func TestCloudWithoutTheRightSaysWhichItLacks(t *testing.T) {
	s := newSite(t)
	n := startEdge(s, s.CloudAs(cloudWith(s)), "shop")
	s.ExpectStatus(n.kubelet.Do(t.Context(), http.MethodPost, whoAmI, "{}"), http.StatusForbidden, "kube-apiserver-client-kubelet", "relay.kubelets")
}

func TestOnlyThisNodesClientCertificatesAreTheKubelet(t *testing.T) {
	s := newSite(t)
	cloud, ctx := s.Cloud(), t.Context()
	n, other := startNode(s, cloud, "a"), startNode(s, cloud, "b")
	signedByCluster := func(user string, groups ...string) *rest.Config {
		config := rest.AnonymousClientConfig(n.config())
		var err error
		config.CertFile, config.KeyFile, err = plane.ClientCertificate(fmt.Sprint(s.Namespace, user, len(groups)), user, groups...)
		s.Must(err)
		return config
	}
	// A kubelet that rotates its certificate shows the cluster's, and may show it first after a boot without a link.
	own := signedByCluster("system:node:"+n.Name, "system:nodes")
	s.AwaitCode(n.clientWith(own), n.podsPath(), http.StatusOK)
	n.powerCut()
	s.Get(n.clientWith(own), n.podsPath())
	s.Mend(n.Edge)

	othersOwn := rest.AnonymousClientConfig(n.config())
	othersOwn.CertData, othersOwn.KeyData = other.config().CertData, other.config().KeyData
	serving := rest.AnonymousClientConfig(n.config())
	serving.CertFile = filepath.Join(n.DataDir, "serving.pem")
	serving.KeyFile = serving.CertFile
	s.Eventually("the node's serving certificate", func() error { _, err := os.Stat(serving.CertFile); return err })
	for name, config := range map[string]*rest.Config{
		"none": rest.AnonymousClientConfig(n.config()), "another node's own": othersOwn, "the node's serving certificate": serving,
		"another node's": signedByCluster("system:node:"+other.Name, "system:nodes"), "no node's": signedByCluster("system:node:" + n.Name),
		"an administrator's": signedByCluster("admin", "system:masters"),
	} {
		if answer := n.clientWith(config).Get(ctx, n.podsPath()); answer.OK() {
			t.Errorf("%s certificate gets %s", name, answer)
		}
	}
}

func TestKubeconfigThatWasThereIsKept(t *testing.T) {
	s := newSite(t)
	file := filepath.Join(s.Dir, "shop.conf")
	s.Must(os.WriteFile(file, []byte("kubeadm's"), 0o644))
	n := startEdge(s, s.Cloud(), "shop")
	s.Crash(n.Process)
	kept, err := os.ReadFile(file + ".before-metarelay")
	info, statErr := os.Stat(file)
	if err != nil || string(kept) != "kubeadm's" || statErr != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("it kept %q (%v), and wrote %v (%v)", kept, err, info, statErr)
	}
	s.AwaitCode(n.kubelet, n.podsPath(), http.StatusOK)
}
