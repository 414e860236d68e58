//go:build release

package release

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
	certutil "k8s.io/client-go/util/cert"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func cloudCommand(s *site.Site, cloud *relay.Cloud, args ...string) string {
	s.T.Helper()
	return strings.TrimSpace(s.Command(cloud, args...))
}

func nodeList(s *site.Site, cloud *relay.Cloud) gjson.Result {
	s.T.Helper()
	return gjson.Parse(cloudCommand(s, cloud, "node", "list", "--output=json"))
}

func listedNode(s *site.Site, cloud *relay.Cloud, edge *relay.Edge) gjson.Result {
	s.T.Helper()
	return nodeList(s, cloud).Get(fmt.Sprintf("#(name==%q)", edge.Name))
}

func awaitNodeState(s *site.Site, cloud *relay.Cloud, edge *relay.Edge, want string) {
	s.T.Helper()
	s.Eventually(edge.Name+" to be listed as "+want, func() error {
		node := listedNode(s, cloud, edge)
		return site.Expect(node.Get("state").Str == want, "it is %s", node)
	})
}

// awaitRevoked waits until a node has heard that it is revoked, and checks that it has no link.
func awaitRevoked(s *site.Site, edge *relay.Edge) {
	s.T.Helper()
	s.Eventually(edge.Name+" to be refused", func() error {
		link := s.Get(edge.Admin, "/status").Get("link")
		return site.Expect(!link.Get("up").Bool() && strings.Contains(link.Get("problem").Str, "revoked"), "its link is %s", link)
	})
}

// awaitView waits until the status shows a view in a state and with so many objects. That does not wake the view.
func awaitView(s *site.Site, edge *relay.Edge, scope, state string, objects int) {
	s.T.Helper()
	s.Eventually(fmt.Sprintf("%s to be %s with %d objects", scope, state, objects), func() error {
		views := s.Get(edge.Admin, "/status").Get("views")
		view := views.Get(fmt.Sprintf("#(scope==%q)", scope))
		return site.Expect(view.Get("state").Str == state && view.Get("objects").Int() == int64(objects), "the views are %s", views)
	})
}

// servingCertificate returns what a node's API shows to a client that trusts only the given file.
func servingCertificate(s *site.Site, edge *relay.Edge, caFile string) (*x509.Certificate, error) {
	roots, err := certutil.NewPool(caFile)
	if err != nil {
		return nil, err
	}
	var shown *x509.Certificate
	dialer := tls.Dialer{Config: &tls.Config{RootCAs: roots, VerifyConnection: func(state tls.ConnectionState) error {
		shown = state.PeerCertificates[0]
		return nil
	}}}
	conn, err := dialer.DialContext(s.T.Context(), "tcp", strings.TrimPrefix(edge.API.URL, "https://"))
	if err != nil {
		return nil, err
	}
	return shown, conn.Close()
}

// awaitSignedCertificate waits until a node serves with a certificate that pods trust.
func awaitSignedCertificate(s *site.Site, edge *relay.Edge) (signed *x509.Certificate) {
	s.T.Helper()
	s.Eventually("a certificate from the cluster's signer", func() (err error) {
		signed, err = servingCertificate(s, edge, s.Plane.CAFile)
		return err
	})
	return signed
}
