package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/simnode"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// tokenFile writes a token as an editor on Windows would.
func tokenFile(s *site.Site, token string) string {
	path := filepath.Join(s.Dir, "token")
	s.Must(os.WriteFile(path, []byte("\ufeff  "+strings.TrimSpace(token)+" \r\n"), 0o600))
	return "--token-file=" + path
}

func TestTokensAreListedDeletedAndClaimOnlyFreeNames(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	fleet, spare := createToken(s, cloud), createToken(s, cloud, "--node="+s.NodeName("spare"), "--ttl=1h")
	s.Edge(cloud, "first", tokenFile(s, fleet))
	s.Create("/api/v1/nodes", `{"metadata":{"name":%q}}`, s.NodeName("kubelet"))
	elsewhere := "--data-dir=" + filepath.Join(s.Dir, "elsewhere")
	expectFailure(s, s.NewEdge(cloud, "first", "--token="+fleet, elsewhere).Process, "another node has already joined as")
	expectFailure(s, s.NewEdge(cloud, "kubelet", "--token="+fleet).Process, "already has a Node named")
	s.Edge(cloud, "kubelet")

	id, secret := strings.Split(spare, ".")[1], strings.TrimSpace(strings.Split(spare, ".")[2])
	if listed := s.Command(cloud, "token", "list"); !strings.Contains(tidy(listed), id+" "+s.NodeName("spare")) || !strings.Contains(listed, "<any>") || strings.Contains(listed, secret) {
		t.Errorf("token list printed\n%s", listed)
	}
	s.Command(cloud, "token", "delete", id)
	expectFailure(s, s.NewEdge(cloud, "spare", "--token="+spare).Process, "the join token is not known")
	if _, err := cloud.Command(t.Context(), "token", "delete", id); err == nil || !strings.Contains(err.Error(), "there is no join token") {
		t.Errorf("a second delete gave %v", err)
	}

	s.Until("guessing to be slowed", func() bool {
		_, err := simnode.Join(t.Context(), cloud.Address, spare, "guess")
		return strings.HasPrefix(err.Error(), "429 too many attempts")
	})
	_, err := simnode.Join(t.Context(), cloud.Address, fleet, s.NodeName("honest"))
	s.Must(err)
}

func TestRevokedNodeIsDroppedAndKeptOutByEveryReplica(t *testing.T) {
	s := newSite(t)
	one, two := s.Cloud(), s.Cloud()
	edge := s.Edge(two, "edge", tokenFile(s, createToken(s, one, "--node="+s.NodeName("edge"))))
	s.ConfigMap("a")
	s.Get(edge.API, s.Path("configmaps"))
	s.Command(one, "node", "revoke", edge.Name)
	s.AwaitLog(edge, "this node was revoked")
	s.AwaitMetric(two.Admin, 0, "metarelay_cloud_nodes")
	edge.Link.Retarget(one.Address)
	tokenFile(s, createToken(s, one))
	s.Until("the other replica to refuse it, token and all", func() bool { return strings.Contains(one.Output(), `path="/v1/join" reason="this node was revoked`) })
	s.ExpectNames(edge.API, s.Path("configmaps"), "a")

	// New hardware takes the name, and the old key stays out.
	tokenFile(s, "")
	s.Edge(one, "edge", "--data-dir="+filepath.Join(s.Dir, "new"))
	s.Until("the old key to be refused", func() bool { return strings.Contains(one.Output(), "another key has joined") })
	if _, err := one.Command(t.Context(), "node", "revoke", "typo"); err == nil || !strings.Contains(err.Error(), `no node has joined as "typo"`) {
		t.Errorf("revoking a stranger gave %v", err)
	}
}

func linkCertificate(s *site.Site, edge *relay.Edge) *x509.Certificate {
	chain, err := certutil.CertsFromFile(filepath.Join(edge.DataDir, "node.crt"))
	s.Must(err)
	return chain[0]
}

func TestCertificateRenewsEarlyAndAfterItsExpiryWithinTheGrace(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud("--node-cert-lifetime=4s")
	edge := s.Edge(cloud, "edge")
	edge.Args = append(edge.Args, "--token=")
	s.Get(edge.API, s.Path("configmaps"))
	first, connections := linkCertificate(s, edge), edge.Link.Connections()
	s.Until("a renewal", func() bool { return linkCertificate(s, edge).NotAfter.After(first.NotAfter) })
	if edge.Link.Connections() != connections {
		t.Error("the renewal cost the node its link")
	}
	expire := func() {
		s.Cut(edge)
		s.Until("the certificate to expire", func() bool { return time.Since(linkCertificate(s, edge).NotAfter) > time.Second })
		s.Crash(edge.Process)
		s.Get(edge.API, s.Path("configmaps"))
	}
	expire()
	s.Mend(edge)
	s.Until("a renewal", func() bool { return linkCertificate(s, edge).NotAfter.After(time.Now()) })

	expire()
	cloud.Args = append(cloud.Args, "--node-cert-grace=1ms")
	s.Crash(cloud.Process)
	edge.Link.Mend()
	s.AwaitLog(edge, "the node needs a new join token")
}

func TestNodeRejoinsAReplacedCAWithItsCache(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge", tokenFile(s, createToken(s, cloud)))
	s.ConfigMap("a")
	s.Get(edge.API, s.Path("configmaps"))
	s.Delete("/api/v1/namespaces/" + s.SystemNamespace() + "/secrets/metarelay-ca")
	fresh := createToken(s, cloud)
	s.AwaitLog(edge, "the node needs a new join token")
	s.ExpectNames(edge.API, s.Path("configmaps"), "a")
	tokenFile(s, fresh)
	s.ConfigMap("b")
	s.AwaitSame(edge.API, s.Path("configmaps"))
	if full := s.Metric(cloud.Admin, "metarelay_cloud_catch_ups_total", "full"); full != 1 {
		t.Errorf("the view was sent whole %v times", full)
	}
}

func TestNodeThatSpeaksTheProtocolGetsNoMoreThanItsRights(t *testing.T) {
	s := newSite(t)
	// The apiserver prefers a client certificate to any token that comes with it.
	certFile, keyFile, err := s.Plane.ClientCertificate(s.Namespace, "the-cloud", "system:masters")
	s.Must(err)
	config, err := clientcmd.LoadFromFile(s.Plane.Kubeconfig)
	s.Must(err)
	user := config.AuthInfos["default"]
	user.Token, user.ClientCertificate, user.ClientKey = "", certFile, keyFile
	kubeconfig := filepath.Join(s.Dir, "certificate.kubeconfig")
	s.Must(clientcmd.WriteToFile(*config, kubeconfig))
	cloud, ctx := s.CloudAs(kubeconfig, "--serving-addresses=192.0.2.0/24"), t.Context()
	node, neighbour, name := s.SimulatedNode(cloud, "rogue"), s.SimulatedNode(cloud, "neighbour"), s.NodeName("rogue")
	s.Secret("one")
	account, _ := s.Reader("app", "configmaps")
	secrets, maps := namespaced(s, "secrets"), namespaced(s, "configmaps")

	t.Log("reading")
	for _, review := range []*protocol.Review{{AsNode: true}, {Token: account.Token}, {Token: "wrong"}, {}} {
		review.Verb, review.Scope = "list", secrets
		if verdict, err := node.Review(ctx, review); err != nil || verdict.Grant != nil {
			t.Errorf("got %+v, %v", verdict, err)
		}
	}
	pod := subscribe(s, node, s.PodToken(account.Name, "mine", name), maps)
	tampered := []byte(strings.Replace(string(pod.Grant), "configmaps", "secrets\x00\x00\x00", 1))
	for _, view := range []*simnode.View{
		{Scope: secrets}, {Scope: secrets, Grant: pod.Grant}, {Scope: secrets, Grant: tampered}, {Scope: secrets, Grant: subscribe(s, neighbour, s.Cluster.Token, secrets).Grant},
		{Scope: protocol.Scope{Version: "v1", Resource: "configmaps"}, Grant: pod.Grant},
		{Scope: protocol.Scope{Version: "v1", Resource: "configmaps/../secrets", Namespace: s.Namespace}, Grant: pod.Grant},
	} {
		if err := node.Subscribe(ctx, view); !protocol.EndsGrant(err) && !protocol.Unsupported.Is(err) {
			t.Errorf("subscribing to %v gave %v", view.Scope, err)
		}
	}
	s.Delete(s.Path("pods/mine"))
	s.Until("the deleted pod's view to end", func() bool { return protocol.CallerGone.Is(pod.Refusal()) })
	s.Until("its grant to be refused", func() bool { return protocol.CallerGone.Is(node.Subscribe(ctx, pod)) })

	t.Log("writing")
	const review = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
	for _, c := range []struct {
		request protocol.Request
		want    string
	}{
		{protocol.Request{}, ""},
		{protocol.Request{Token: account.Token}, account.User},
		{protocol.Request{AsNode: true, Token: account.Token}, "system:node:" + name},
		{protocol.Request{AsNode: true, Header: http.Header{"impersonate-user": {"system:node:other"}}}, ""},
		{protocol.Request{AsNode: true, Header: http.Header{"Impersonate-Group": {"system:masters"}}}, ""},
		{protocol.Request{Header: http.Header{"Impersonate-User": {"admin"}}}, ""},
		{protocol.Request{Header: http.Header{"X-Remote-User": {"admin"}, "Authorization": {"Bearer " + s.Cluster.Token}}}, ""},
	} {
		c.request.Method, c.request.URI, c.request.Body = http.MethodPost, review, []byte("{}")
		answer, err := node.Request(ctx, &c.request)
		if got := answer.Get("status.userInfo.username").Str; got != c.want {
			t.Errorf("%v ran as %q, want %q (%v)", c.request.Header, got, c.want, err)
		}
	}
	if _, err := node.Request(ctx, &protocol.Request{Method: http.MethodGet, URI: cloud.Admin.URL + "/metrics", AsNode: true}); !protocol.Unsupported.Is(err) {
		t.Errorf("a request for another host gave %v", err)
	}

	t.Log("certificates")
	own := pkix.Name{CommonName: "system:node:" + name, Organization: []string{"system:nodes"}}
	for _, names := range []x509.CertificateRequest{
		{Subject: own, DNSNames: []string{"kubernetes.default.svc"}},
		{Subject: own, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv4(10, 96, 0, 1)}},
		{Subject: pkix.Name{CommonName: "system:node:other", Organization: own.Organization}, DNSNames: []string{"localhost"}},
		{Subject: pkix.Name{CommonName: own.CommonName, Organization: []string{"system:nodes", "system:masters"}}, DNSNames: []string{"localhost"}},
	} {
		_, csr, err := simnode.NewCSR(&names)
		s.Must(err)
		if err := node.Ask(ctx, &protocol.Certify{CSR: csr}, func(protocol.Frame) bool { return false }); !protocol.Unsupported.Is(err) {
			t.Errorf("a request for %v %v %v gave %v", names.Subject, names.DNSNames, names.IPAddresses, err)
		}
	}

	t.Log("bad frames")
	node.Open(protocol.Encoded{0x81, 0xff, 0xff, 0xff, 0xff, 0x7f}, func(uint64, protocol.Encoded) {})
	s.Until("the link to be dropped", func() bool { return !node.Connected() })
	if !neighbour.Connected() {
		t.Error("the neighbour lost its link")
	}
}

func TestNodesCertificateCannotPassForTheClouds(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge")
	token := createToken(s, cloud, "--node="+protocol.ServerName)
	rogue, err := simnode.Join(t.Context(), cloud.Address, token, protocol.ServerName)
	s.Must(err)
	chain, err := certutil.CertsFromFile(filepath.Join(edge.DataDir, "node.crt"))
	s.Must(err)
	rogue.Certificate.Certificate = append(rogue.Certificate.Certificate, chain[1].Raw)
	impostor := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { t.Errorf("the node sent %s to an impostor", r.URL) }))
	impostor.TLS, impostor.Config.ErrorLog = &tls.Config{Certificates: []tls.Certificate{rogue.Certificate}}, log.New(io.Discard, "", 0)
	impostor.StartTLS()
	defer impostor.Close()
	edge.Link.Retarget(impostor.Listener.Addr().String())
	edge.Link.Drop()
	s.AwaitLog(edge, "the server is not the cloud that this node trusts")
}

func TestShippedPolicyPointsPodsAtTheNode(t *testing.T) {
	s := newCluster(t, "--feature-gates=MutatingAdmissionPolicy=true", "--runtime-config=admissionregistration.k8s.io/v1beta1=true")
	policy, err := os.ReadFile(filepath.Join(tools.Root(), "deploy", "point-pods-at-the-node.yaml"))
	s.Must(err)
	if !s.Cluster.Get(t.Context(), "/apis/admissionregistration.k8s.io/v1/mutatingadmissionpolicies").OK() {
		policy = []byte(strings.ReplaceAll(string(policy), "k8s.io/v1\n", "k8s.io/v1beta1\n"))
	}
	s.Must(os.WriteFile(filepath.Join(s.Dir, "policy.yaml"), policy, 0o600))
	newKubectl(s, "direct", s.Cluster).run("apply -f " + filepath.Join(s.Dir, "policy.yaml"))
	admit := func(labels, spec string) api.Answer {
		return s.Cluster.Do(t.Context(), http.MethodPost, s.Path("pods?dryRun=All"), `{"metadata":{"name":"p","labels":{`+labels+`}},"spec":{`+spec+`}}`)
	}
	const (
		enabled = `"metarelay.io/enabled":"true"`
		node    = `{"name":"KUBERNETES_SERVICE_HOST","value":"169.254.20.51"},{"name":"KUBERNETES_SERVICE_PORT","value":"10551"}`
		own     = `{"name":"OWN","value":"kept"}`
		derived = `{"name":"URL","value":"https://$(KUBERNETES_SERVICE_HOST)"},{"name":"EMPTY"},` +
			`{"name":"CPU","valueFrom":{"resourceFieldRef":{"resource":"limits.cpu","divisor":"1m"}}},{"name":"S","valueFrom":{"secretKeyRef":{"name":"s","key":"k","optional":true}}}`
		host = `{"name":"KUBERNETES_SERVICE_HOST","valueFrom":{"configMapKeyRef":{"name":"m","key":"k"}}}`
	)
	s.Until("the policy", func() bool {
		return admit(enabled, `"containers":[{"name":"c","image":"i"}]`).Get("spec.containers.0.env").Raw == "["+node+"]"
	})
	for name, c := range map[string]struct{ container, kept string }{
		"no variables":         {`"env":[]`, ""},
		"a repeated variable":  {`"env":[` + own + `,` + own + `]`, "," + own + "," + own},
		"the host from a map":  {`"env":[` + own + `,` + host + `]`, "," + own},
		"the host twice":       {`"env":[` + host + `,` + own + `,{"name":"KUBERNETES_SERVICE_HOST","value":"elsewhere"},{"name":"LAST"}]`, "," + own + `,{"name":"LAST"}`},
		"references":           {`"env":[` + derived + `]`, "," + derived},
		"variables from a map": {`"envFrom":[{"configMapRef":{"name":"m"}}]`, ""},
		"a repeated port":      {`"ports":[{"containerPort":80,"name":"a"},{"containerPort":80,"name":"b"}]`, ""},
		"a second pass":        {`"env":[` + node + `,` + own + `]`, "," + own},
	} {
		spec := fmt.Sprintf(`"imagePullSecrets":[{"name":"twice"},{"name":"twice"}],"hostAliases":[{"ip":"10.0.0.1","hostnames":["a"]},{"ip":"10.0.0.1","hostnames":["b"]}],
			"initContainers":[{"name":"init","image":"i",%[1]s},{"name":"sidecar","image":"i","restartPolicy":"Always",%[1]s}],
			"containers":[{"name":"c","image":"i",%[1]s},{"name":"d","image":"i",%[1]s}]`, c.container)
		got, unlabelled := admit(enabled, spec), admit("", spec)
		s.Must(unlabelled.Err())
		want := unlabelled.Get("spec").Raw
		if strings.Count(want, "169.254.20.51") != strings.Count(spec, "169.254.20.51") {
			t.Errorf("with %s, a pod without the label became %s", name, want)
		}
		for _, container := range []string{"initContainers.0", "initContainers.1", "containers.0", "containers.1"} {
			if env := got.Get("spec." + container + ".env").Raw; env != "["+node+c.kept+"]" {
				t.Errorf("with %s, %s has %s: %s", name, container, env, got)
			}
		}
		for _, rest := range []string{"imagePullSecrets", "hostAliases", "containers.#.ports", "containers.#.envFrom", "initContainers.#.restartPolicy"} {
			if is, was := got.Get("spec."+rest).Raw, unlabelled.Get("spec."+rest).Raw; got.OK() && is != was {
				t.Errorf("with %s, %s is %s, not %s", name, rest, is, was)
			}
		}
	}
}
