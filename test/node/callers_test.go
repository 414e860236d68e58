//go:build linux && node

package node

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"strings"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/realnode/probe"
)

// apiAddresses are where a pod finds the API. The empty one is that of its variables.
var apiAddresses = []string{"", "kubernetes.default.svc"}

func testUnmodifiedPods(s shop) {
	if address := s.lastStart(s.nameOf(clerk)).APIAddress; address != edgeAddress {
		s.T.Errorf("the pod's variables lead to %s", address)
	}
	for _, address := range apiAddresses {
		read := probe.Request{Address: address, Method: http.MethodGet, Path: s.settingsPath()}
		response := s.expectCode(s.nameOf(clerk), read, http.StatusOK)
		if s.isFromApiserver(response) || !strings.Contains(response.Body, "settings of "+s.Name) {
			s.T.Errorf("at %q the edge did not answer with the ConfigMap: %s", address, response.Body)
		}
		// This one has not loaded the node's CA.
		if response := s.expectCode(s.nameOf(veteran), read, http.StatusOK); !s.isFromApiserver(response) {
			s.T.Errorf("at %q a pod from before the move was not passed through", address)
		}
	}
}

func testOptOut(s shop) {
	const loner = "loner"
	s.createPod(workload{app: loner, labels: map[string]string{"metarelay.io/enabled": "false"}})
	s.awaitPods(loner, 1)
	for _, address := range apiAddresses {
		if response := s.expectCode(s.nameOf(loner), probe.Request{Address: address, Method: http.MethodGet, Path: s.settingsPath()}, http.StatusOK); !s.isFromApiserver(response) {
			s.T.Errorf("at %q the edge answered a pod that has opted out", address)
		}
	}
}

func (s shop) certificateOf(response probe.Response) *x509.Certificate {
	s.T.Helper()
	certificate, err := x509.ParseCertificate(response.Certificate)
	s.Must(err)
	return certificate
}

func (s shop) isFromApiserver(response probe.Response) bool {
	return s.certificateOf(response).Subject.CommonName == "kube-apiserver"
}

func testRights(s, other shop) {
	testKubeletRights(s, other)
	testNoPodActsAsTheNode(s)
	served := s.certificateOf(s.expectCode(s.nameOf(clerk), probe.Request{Address: "kubernetes.default.svc", Method: http.MethodGet, Path: s.settingsPath()}, http.StatusOK))
	if _, err := served.Verify(x509.VerifyOptions{Roots: s.trustOf(clerk)}); err != nil {
		s.T.Errorf("the node's own pod does not trust it: %v", err)
	}
	if _, err := served.Verify(x509.VerifyOptions{Roots: other.trustOf(clerk)}); err == nil {
		s.T.Errorf("a pod on %s trusts the certificate that %s shows as the apiserver's", other.Name, s.Name)
	}
}

// trustOf returns the ca.crt that a bare pod has mounted.
func (s shop) trustOf(app string) *x509.CertPool {
	s.T.Helper()
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM([]byte(s.shell("cat /var/lib/kubelet/pods/" + s.lastStart(s.nameOf(app)).UID + "/volumes/*/kube-api-access-*/ca.crt"))) {
		s.T.Fatalf("%s has no certificate in its ca.crt", s.nameOf(app))
	}
	return pool
}

// asKubelet returns a client on the node that calls the edge at the kubelet's address and under its name.
// It shows the certificates that choose returns, given the kubeconfig's.
func (s shop) asKubelet(choose func(own tls.Certificate) []tls.Certificate) api.Client {
	s.T.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", s.node.Path(edgeKubeconfig))
	s.Must(err)
	own, err := tls.X509KeyPair(config.CertData, config.KeyData)
	s.Must(err)
	client := s.node.Client(api.New(config.Host, ""))
	settings := client.HTTP.Transport.(*http.Transport).TLSClientConfig //nolint:forcetypeassert // api.New makes one
	settings.ServerName, settings.Certificates = config.ServerName, choose(own)
	return client
}

type call struct{ method, uri, body string }

// callsAbout are what a shop's own kubelet may do with its objects.
func callsAbout(s shop) []call {
	pod := s.nameOf(till)
	return []call{
		{http.MethodGet, s.Path("secrets/" + s.Name), ""},
		{http.MethodGet, s.Path("secrets?fieldSelector=metadata.name=" + s.Name), ""},
		{http.MethodGet, s.Path("configmaps/" + s.Name), ""},
		{http.MethodGet, s.Path("persistentvolumeclaims/" + s.Name), ""},
		{http.MethodGet, s.Path("pods/" + pod), ""},
		{http.MethodGet, "/api/v1/pods?fieldSelector=spec.nodeName=" + s.Name, ""},
		{http.MethodGet, "/api/v1/nodes/" + s.Name, ""},
		{http.MethodPatch, "/api/v1/nodes/" + s.Name + "?dryRun=All", `{"metadata":{"annotations":{"example.com/visited":"yes"}}}`},
		{http.MethodPatch, s.Path("pods/" + pod + "/status?dryRun=All"), `{"status":{"message":"visited"}}`},
		{http.MethodPost, s.Path("serviceaccounts/staff/token"), fmt.Sprintf(`{"spec":{"boundObjectRef":{"apiVersion":"v1","kind":"Pod","name":%q,"uid":%q}}}`, pod, s.lastStart(pod).UID)},
	}
}

func testKubeletRights(s, other shop) {
	kubelet := s.asKubelet(func(own tls.Certificate) []tls.Certificate { return []tls.Certificate{own} })
	if user := s.Do(kubelet, http.MethodPost, "/apis/authentication.k8s.io/v1/selfsubjectreviews", "{}").Get("status.userInfo.username").Str; user != "system:node:"+s.Name {
		s.T.Errorf("the kubelet is %q", user)
	}
	for _, c := range callsAbout(s) {
		s.Do(kubelet, c.method, c.uri, c.body)
	}
	for _, c := range append(callsAbout(other),
		call{http.MethodGet, s.Path("secrets"), ""}, call{http.MethodGet, "/api/v1/pods", ""},
		call{http.MethodPatch, "/api/v1/nodes/" + s.Name, `{"metadata":{"labels":{"node-restriction.kubernetes.io/trusted":"yes"}}}`},
	) {
		if answer := kubelet.Do(s.T.Context(), c.method, c.uri, c.body); answer.Code != http.StatusForbidden {
			s.T.Errorf("%s %s got %d", c.method, c.uri, answer.Code)
		}
	}
}

func testNoPodActsAsTheNode(s shop) {
	const agent = "agent"
	s.createPod(workload{app: agent, hostNetwork: true})
	s.awaitPods(agent, 1)
	// The kubelet may read this, and the pods may not.
	secret := s.Path("secrets/" + s.Name)
	for _, app := range []string{clerk, agent} {
		for _, anonymous := range []bool{false, true} {
			s.expectCode(s.nameOf(app), probe.Request{Method: http.MethodGet, Path: secret, Anonymous: anonymous}, http.StatusForbidden)
		}
	}
	// A pod in the node's network can also call as the kubelet does, but for the key.
	stranger, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	s.Must(err)
	for name, choose := range map[string]func(tls.Certificate) []tls.Certificate{
		"no certificate": func(tls.Certificate) []tls.Certificate { return nil },
		"a certificate of its own making": func(own tls.Certificate) []tls.Certificate {
			template := &x509.Certificate{Subject: own.Leaf.Subject, NotAfter: own.Leaf.NotAfter, ExtKeyUsage: own.Leaf.ExtKeyUsage}
			forged, err := x509.CreateCertificate(rand.Reader, template, &x509.Certificate{RawSubject: own.Leaf.RawIssuer}, stranger.Public(), stranger)
			s.Must(err)
			return []tls.Certificate{{Certificate: [][]byte{forged}, PrivateKey: stranger}}
		},
	} {
		if answer := s.asKubelet(choose).Get(s.T.Context(), secret); answer.OK() {
			s.T.Errorf("with %s, a caller on the node got the kubelet's Secret", name)
		}
	}
	if mode := strings.TrimSpace(s.shell("stat --format=%U:%a " + edgeKubeconfig)); mode != "root:600" {
		s.T.Errorf("the kubelet's kubeconfig has the owner and mode %s", mode)
	}
}
