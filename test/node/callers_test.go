//go:build linux && node

package node

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"os"
	"strings"

	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/cert"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/realnode/probe"
	"github.com/metarelay/metarelay/test/internal/tools"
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

// testKubeletRights uses the kubelet's credential, as a thief of the node would.
func testKubeletRights(s, other shop) {
	path, err := tools.Find(s.T.Context(), "kubectl", s.T.Logf)
	s.Must(err)
	program, err := os.ReadFile(path)
	s.Must(err)
	s.Must(s.node.WriteFile("/root/kubectl", program, 0o755))
	asKubelet := func(command string) (string, error) {
		return s.node.Shell(s.T.Context(), "./kubectl --kubeconfig="+edgeKubeconfig+" --namespace="+s.Namespace+" "+command)
	}
	if user, err := asKubelet("auth whoami --output=jsonpath={.status.userInfo.username}"); err != nil || user != "system:node:"+s.Name {
		s.T.Errorf("the kubelet is %q: %v", user, err)
	}
	// Each command is about one shop's object.
	commands := func(of shop) []string {
		return []string{
			"get secret " + of.Name, "get configmap " + of.Name, "get persistentvolumeclaim " + of.Name, "get pod " + of.nameOf(till),
			"get secrets --field-selector=metadata.name=" + of.Name, "get pods --field-selector=spec.nodeName=" + of.Name,
			"annotate node " + of.Name + " example.com/visited=yes",
			fmt.Sprintf(`patch pod %s --subresource=status --type=merge --patch='{"status":{"message":"visited"}}'`, of.nameOf(till)),
			fmt.Sprintf("create token staff --bound-object-kind=Pod --bound-object-name=%s --bound-object-uid=%s", of.nameOf(till), of.lastStart(of.nameOf(till)).UID),
		}
	}
	for _, command := range commands(s) {
		if _, err := asKubelet(command); err != nil {
			s.T.Error(err)
		}
	}
	for _, command := range append(commands(other), "get secrets", "get pods", "label node "+s.Name+" node-restriction.kubernetes.io/trusted=yes") {
		if output, err := asKubelet(command); err == nil || !strings.Contains(strings.ToLower(output), "forbidden") {
			s.T.Errorf("%s was not forbidden: %v", command, err)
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
		s.expectCode(s.nameOf(app), probe.Request{Method: http.MethodGet, Path: secret}, http.StatusForbidden)
		s.expectCode(s.nameOf(app), probe.Request{Method: http.MethodGet, Path: secret, Anonymous: true}, http.StatusUnauthorized)
	}
	// A pod in the node's network can also ask at the kubelet's address and under its name, with a key of its own.
	config, err := clientcmd.LoadFromFile(s.node.Path(edgeKubeconfig))
	s.Must(err)
	server := config.Clusters[config.Contexts[config.CurrentContext].Cluster]
	certificate, key, err := cert.GenerateSelfSignedCertKey("system:node:"+s.Name, nil, nil)
	s.Must(err)
	forged, err := tls.X509KeyPair(certificate, key)
	s.Must(err)
	for _, certificates := range [][]tls.Certificate{nil, {forged}} {
		client := s.node.Client(api.New(server.Server, ""))
		settings := client.HTTP.Transport.(*http.Transport).TLSClientConfig //nolint:forcetypeassert // api.New makes one
		settings.ServerName, settings.Certificates = server.TLSServerName, certificates
		if answer := client.Get(s.T.Context(), secret); answer.Code != http.StatusUnauthorized && !strings.Contains(answer.String(), "tls:") {
			s.T.Errorf("with %d certificates of its own, a caller on the node got %s", len(certificates), answer)
		}
	}
	if mode := strings.TrimSpace(s.shell("stat --format=%U:%a " + edgeKubeconfig)); mode != "root:600" {
		s.T.Errorf("the kubelet's kubeconfig has the owner and mode %s", mode)
	}
}
