package kubeadm

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/util/wait"
	kubeconfig "k8s.io/client-go/tools/clientcmd/api/v1"
	"sigs.k8s.io/yaml"

	"github.com/metarelay/metarelay/edge/internal/nodeca"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// servingWait lets the edge connect, and the cloud get a certificate for the node.
	servingWait = 90 * time.Second
	// preparedWait is for a full node on a slow link.
	preparedWait = 10 * time.Minute
	// maxAnswer is far above a node's pods.
	maxAnswer = 32 << 20
)

// caller is the kubelet as it will call the edge.
type caller struct {
	server string
	tls    *tls.Config
	user   string
}

// check is one try of a caller's. final says that waiting will not help.
type check func(c *caller, ctx context.Context) (final bool, err error)

// await repeats a check as the kubelet of a kubeconfig, and returns its last failure.
func (n Node) await(ctx context.Context, file string, patience time.Duration, try check) error {
	c, err := n.readCaller(file)
	if err != nil {
		return err
	}
	var problem error
	err = wait.PollUntilContextTimeout(ctx, time.Second/4, patience, true, func(ctx context.Context) (bool, error) {
		final, err := try(c, ctx)
		if ctx.Err() == nil {
			problem = err
		}
		return err == nil || final, nil
	})
	return cmp.Or(problem, err)
}

// readCaller prefers the kubelet's own certificate to the kubeconfig's, as the kubelet does.
func (n Node) readCaller(file string) (*caller, error) {
	text, err := os.ReadFile(n.path(file))
	if err != nil {
		return nil, fmt.Errorf("the edge has not written the kubeconfig; is its unit the one from deploy/? %w", err)
	}
	var config kubeconfig.Config
	if yaml.Unmarshal(text, &config) != nil || len(config.Clusters) != 1 || len(config.AuthInfos) != 1 {
		return nil, fmt.Errorf("%s is not the edge's kubeconfig", file)
	}
	cluster, user := config.Clusters[0].Cluster, config.AuthInfos[0].AuthInfo
	pair, err := tls.X509KeyPair(user.ClientCertificateData, user.ClientKeyData)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	name := pair.Leaf.Subject.CommonName
	if own, valid := n.ownCertificate(); own != nil && own.Leaf.Subject.CommonName != name {
		return nil, fmt.Errorf("the kubelet is %q and the edge is %q: give the edge the Node's name", own.Leaf.Subject.CommonName, name)
	} else if valid {
		pair = *own
	}
	settings := &tls.Config{MinVersion: tls.VersionTLS13, ServerName: cluster.TLSServerName, RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{pair}}
	settings.RootCAs.AppendCertsFromPEM(cluster.CertificateAuthorityData)
	return &caller{server: cluster.Server, tls: settings, user: name}, nil
}

// ownCertificate returns nil if the kubelet has none.
func (n Node) ownCertificate() (pair *tls.Certificate, valid bool) {
	own, err := tls.LoadX509KeyPair(n.path(CertificateFile), n.path(CertificateFile))
	if err != nil {
		return nil, false
	}
	return &own, time.Now().Before(own.Leaf.NotAfter)
}

// Prepare comes before each start of a kubelet that is behind the edge. One whose own certificate has expired would
// show none. Without the file, it shows the kubeconfig's, and asks for a new one of its own as soon as it can.
func (n Node) Prepare() error {
	if own, valid := n.ownCertificate(); own == nil || valid {
		return nil
	}
	n.say("The kubelet's own certificate has expired. It will use the edge's until it has a new one")
	return os.Rename(n.path(CertificateFile), n.path(CertificateFile)+".expired")
}

// A review is a request that only the apiserver answers, and that changes nothing.
const (
	reviewPath = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
	anyReview  = `{"spec":{"user":"nobody","nonResourceAttributes":{"verb":"get","path":"/"}}}`
)

// KubeletName returns the node in the kubelet's own certificate, or "" if it has none.
func (n Node) KubeletName() string {
	own, _ := n.ownCertificate()
	if own == nil {
		return ""
	}
	name, _ := protocol.NodeNameIn(own.Leaf) // then it has none
	return name
}

// TryAttached says whether the edge forwards for a kubelet that is behind it, and holds what a reboot needs.
// It lists no pods, since the edge would take that for the kubelet's start.
func (n Node) TryAttached(ctx context.Context, kubeconfig string) error {
	ctx, cancel := context.WithTimeout(ctx, reachWait)
	defer cancel()
	c, err := n.readCaller(kubeconfig)
	if err != nil {
		return err
	}
	if _, _, err := c.do(ctx, http.MethodPost, reviewPath, anyReview); err != nil {
		return err
	}
	_, err = c.prepared(ctx)
	return err
}

// served makes the kubelet's first reads, and a request that only the apiserver answers.
func (c *caller) served(ctx context.Context) (final bool, err error) {
	for _, request := range []struct{ method, uri, body string }{
		{http.MethodPost, reviewPath, anyReview},
		{http.MethodGet, c.podsPath(), ""},
		{http.MethodGet, "/api/v1/services", ""},
	} {
		_, code, err := c.do(ctx, request.method, request.uri, request.body)
		if err != nil {
			return code == http.StatusForbidden, err
		}
	}
	return false, nil
}

func (c *caller) prepared(ctx context.Context) (final bool, err error) {
	_, _, err = c.do(ctx, http.MethodGet, nodeca.PreparedPath, "")
	return false, err
}

func (c *caller) podsPath() string {
	return "/api/v1/pods?fieldSelector=spec.nodeName%3D" + url.QueryEscape(strings.TrimPrefix(c.user, "system:node:"))
}

func (c *caller) do(ctx context.Context, method, uri, body string) (answer []byte, code int, err error) {
	request, err := http.NewRequestWithContext(ctx, method, c.server+uri, strings.NewReader(body))
	if err != nil {
		return nil, 0, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := (&http.Transport{TLSClientConfig: c.tls, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return nil, 0, fmt.Errorf("the edge does not take the kubelet; see `metarelay-edge status` and its log: %w", err)
	}
	defer response.Body.Close()
	answer, err = io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	if response.StatusCode >= http.StatusMultipleChoices {
		err = errors.New(response.Status + ": " + command.Printable(gjson.GetBytes(answer, "message").Str))
	}
	return answer, response.StatusCode, err
}
