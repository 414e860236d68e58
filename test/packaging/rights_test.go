//go:build packaging

package packaging

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509/pkix"
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	edgeLabel     = "node-restriction.kubernetes.io/metarelay-edge"
	kubeletSigner = "kubernetes.io/kube-apiserver-client-kubelet"
	requests      = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
)

// expectRights waits until an account has or lacks each right, given as JSON members of a review's attributes.
func expectRights(s *site.Site, account api.Client, rights map[string]bool) {
	s.T.Helper()
	for attributes, want := range rights {
		s.Eventually(attributes, func() error {
			review := s.Do(account, http.MethodPost, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", `{"spec":{"resourceAttributes":{`+attributes+`}}}`)
			return site.Expect(review.Get("status.allowed").Bool() == want, "got %s", review)
		})
	}
}

// requestCertificate asks for a client certificate, and returns its key and the answer to the approval.
func requestCertificate(s *site.Site, account api.Client, name, signer, user, group string) ([]byte, api.Answer) {
	s.T.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	s.Must(err)
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	s.Must(err)
	text, err := cert.MakeCSR(key, &pkix.Name{CommonName: user, Organization: []string{group}}, nil, nil)
	s.Must(err)
	request := fmt.Sprintf(`"metadata":{"name":%q},"spec":{"signerName":%q,"usages":["digital signature","client auth"],"request":%q}`, name, signer, base64.StdEncoding.EncodeToString(text))
	s.Do(account, http.MethodPost, requests, "{"+request+"}")
	return keyPEM, account.Do(s.T.Context(), http.MethodPut, requests+"/"+name+"/approval", "{"+request+`,"status":{"conditions":[{"type":"Approved","status":"True"}]}}`)
}

func TestChartsAccountCanActAsANodeAndAsNobodyElse(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, relay.Binaries{})
	s.ControllerManager("csrsigning")
	account := s.InstallChart().Account

	key, approval := requestCertificate(s, account, "node", kubeletSigner, "system:node:shop-1", "system:nodes")
	s.Must(approval.Err())
	var issued []byte
	s.Eventually("the certificate", func() (err error) {
		issued, err = base64.StdEncoding.DecodeString(s.Get(account, requests+"/node").Get("status.certificate").Str)
		return site.Expect(err == nil && len(issued) > 0, "there is none")
	})
	pair, err := tls.X509KeyPair(issued, key)
	s.Must(err)
	node := api.Client{URL: s.Cluster.URL, HTTP: &http.Client{Transport: &http.Transport{
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true, Certificates: []tls.Certificate{pair}},
	}}}
	if who := s.Do(node, http.MethodPost, "/apis/authentication.k8s.io/v1/selfsubjectreviews", `{}`); who.Get("status.userInfo.username").Str != "system:node:shop-1" {
		t.Errorf("the certificate is not the node's: %s", who)
	}
	s.Do(account, http.MethodDelete, requests+"/node", "")

	_, approval = requestCertificate(s, account, "user", "kubernetes.io/kube-apiserver-client", "alice", "staff")
	s.ExpectStatus(approval, http.StatusForbidden, "not permitted to approve")
	_, approval = requestCertificate(s, account, "user-as-kubelet", kubeletSigner, "alice", "staff")
	s.Must(approval.Err())
	s.Until("the signer to refuse a subject that is no node", func() bool {
		return s.Get(account, requests+"/user-as-kubelet").Get(`status.conditions.#(type=="Failed")`).Exists()
	})
	for _, user := range []string{"system:node:shop-1", "admin", "system:serviceaccount:kube-system:default"} {
		s.ExpectStatus(account.With("Impersonate-User", user).Get(t.Context(), "/version"), http.StatusForbidden, "cannot impersonate")
	}

	approve := `"verb":"approve","group":"certificates.k8s.io","resource":"signers","name":"` + kubeletSigner + `"`
	within := `,"namespace":"` + s.Namespace + `"`
	expectRights(s, s.InstallChart("relay.servingCertificates=false", "relay.resources={configmaps}").Account, map[string]bool{
		approve: true,
		`"verb":"create","group":"certificates.k8s.io","resource":"certificatesigningrequests"`: true,
		`"verb":"watch","resource":"services"`:                                                  true,
		`"verb":"watch","resource":"nodes"`:                                                     true,
	})
	expectRights(s, s.InstallChart("relay.resources={configmaps}", "relay.namespaces={"+s.Namespace+"}").Account, map[string]bool{
		approve: false,
		`"verb":"watch","resource":"services"` + within:          true,
		`"verb":"watch","resource":"nodes"`:                      true,
		`"verb":"patch","resource":"pods"` + within:              true,
		`"verb":"patch","resource":"pods","namespace":"default"`: false,
	})
	expectRights(s, s.InstallChart("relay.kubelets=false", "relay.autonomy=false", "relay.nodeLabels=false").Account, map[string]bool{
		approve: false,
		`"verb":"patch","resource":"pods"` + within:    false,
		`"verb":"create","resource":"events"` + within: false,
		`"verb":"patch","resource":"nodes"`:            false,
	})
}

func TestChartsPoliciesConfineTheCloudsPatches(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, relay.Binaries{})
	account := s.InstallChart().Account
	s.Create(s.Path("pods"), `{"metadata":{"name":"till","labels":{"app":"till"}},"spec":{"containers":[{"name":"main","image":"till"}]}}`)
	s.Create("/api/v1/nodes", `{"metadata":{"name":"new"}}`)
	s.Create("/api/v1/nodes", `{"metadata":{"name":"labelled","labels":{%q:"true","site":"a"}}}`, edgeLabel)
	slices := "/apis/discovery.k8s.io/v1/namespaces/" + s.Namespace + "/endpointslices"
	s.Create(slices, `{"metadata":{"name":"till"},"addressType":"IPv4","endpoints":[{"addresses":["192.0.2.1"],"nodeName":"new"}],"ports":[{"port":80}]}`)
	s.Create(s.Path("endpoints"), `{"metadata":{"name":"till"},"subsets":[{"addresses":[{"ip":"192.0.2.3"},{"ip":"192.0.2.1"}],"ports":[{"port":80}]}]}`)
	pod, slice, endpoints := s.Path("pods/till"), slices+"/till", s.Path("endpoints/till")
	const notReady = `{"key":"node.kubernetes.io/not-ready","operator":"Exists","effect":"NoExecute"}`
	const outages = notReady + `,{"key":"node.kubernetes.io/unreachable","operator":"Exists","effect":"NoExecute"}`
	for _, c := range []struct {
		object, patch string
		allowed       bool
	}{
		{pod, `{"spec":{"containers":[{"name":"main","image":"other"}]}}`, false},
		{pod, `{"spec":{"activeDeadlineSeconds":1}}`, false},
		{pod, `{"spec":{"tolerations":[` + outages + `,{"operator":"Exists"}]}}`, false},
		{pod, `{"metadata":{"labels":{"app":"other"}}}`, false},
		{pod, `{"metadata":{"labels":null}}`, false},
		{pod, `{"metadata":{"finalizers":["example.com/stay"]}}`, false},
		{pod, `{"metadata":{"annotations":{"other":"x"}}}`, false},
		{pod, `{"metadata":{"annotations":{"metarelay.io/toleration-seconds":"x"}},"spec":{"tolerations":[` + outages + `]}}`, true},
		{"/api/v1/nodes/new", `{"metadata":{"labels":{"` + edgeLabel + `":"true"}},"spec":{"unschedulable":true}}`, false},
		{"/api/v1/nodes/new", `{"metadata":{"labels":{"` + edgeLabel + `":"false"}}}`, false},
		{"/api/v1/nodes/labelled", `{"metadata":{"labels":{"` + edgeLabel + `":null}}}`, false},
		{"/api/v1/nodes/labelled", `{"metadata":{"labels":{"site":null}}}`, false},
		{"/api/v1/nodes/labelled", `{"metadata":{"annotations":{"metarelay.io/autonomy":"1h"}}}`, false},
		{"/api/v1/nodes/new", `{"metadata":{"labels":{"` + edgeLabel + `":"true"}}}`, true},
		{slice, `{"endpoints":[{"addresses":["192.0.2.2"]}]}`, false},
		{slice, `{"metadata":{"labels":{"kubernetes.io/service-name":"other"}}}`, false},
		{slice, `{"metadata":{"annotations":{"metarelay.io/sites":"x"}}}`, true},
		{endpoints, `{"subsets":null}`, false},
		{endpoints, `{"metadata":{"annotations":{"other":"x"}}}`, false},
		{endpoints, `{"metadata":{"annotations":{"metarelay.io/sites":"x"}}}`, true},
	} {
		uri := c.object + "?dryRun=All"
		s.Eventually(c.patch, func() error {
			answer := account.Do(t.Context(), http.MethodPatch, uri, c.patch)
			refused := strings.Contains(answer.Get("message").Str, "metarelay-cloud may")
			return site.Expect(answer.OK() == c.allowed && refused != c.allowed, "got %s", answer)
		})
		// The policies are for the cloud alone.
		s.Do(s.Cluster, http.MethodPatch, uri, c.patch)
	}

	s.ControllerManager("validatingadmissionpolicy-status-controller")
	s.Eventually("the policies to pass the cluster's type check", func() error {
		policies := s.Get(s.Cluster, "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies")
		checked := policies.Get("items.#.status.typeChecking")
		return site.Expect(checked.Raw == "[{},{},{},{}]", "it says %s", checked)
	})
}
