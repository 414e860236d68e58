package diagnose

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/metarelay/metarelay/internal/endpoint"
)

// mountedCAs are the files, in the directory of the node's pods, that in-cluster configuration trusts.
const mountedCAs = "*/volumes/kubernetes.io~projected/kube-api-access-*/ca.crt"

// podAddress is where pods reach the edge.
func (n *node) podAddress() string {
	if n.config.LinkLocalAddress == "" {
		return endpoint.OnThisMachine(n.config.Listen)
	}
	_, port, _ := net.SplitHostPort(n.config.Listen) // Validate has parsed it
	return net.JoinHostPort(n.config.LinkLocalAddress, port)
}

// tryCertificate only warns on a node whose callers may well bring a CA of their own.
func (n *node) tryCertificate(ctx context.Context, podsDir string) {
	if n.running == nil {
		n.Skip("certificate", "it takes a running edge")
		return
	}
	address, roots := n.podAddress(), n.readMountedCAs(podsDir)
	chain, err := fetchChain(ctx, address)
	if err != nil {
		n.Fail("certificate", err.Error(), "Restart the edge, so that it takes these settings.")
		return
	}
	err = n.settle(ctx, func() (err error) {
		if chain, err = fetchChain(ctx, address); err != nil {
			return err
		}
		return judgeChain(chain, address, roots)
	})
	remedy := "Run `metarelay-cloud check`, which tries the cluster's signer, and see the edge's log."
	if n.config.TLSCertFile != "" {
		remedy = "Give --tls-cert-file a valid certificate for that address, from a CA that its callers trust."
	}
	switch {
	case err != nil && n.config.LinkLocalAddress != "" && n.config.TLSCertFile == "":
		n.Fail("certificate", fmt.Sprintf("pods will not trust %s: %v", address, err), remedy)
	case err != nil:
		n.Warn("certificate", fmt.Sprintf("pods will not trust %s: %v", address, err), remedy)
	case roots == nil:
		n.Pass("certificate", fmt.Sprintf("%s has one from %q; no pod runs here whose CA it could be held against", address, chain[0].Issuer.CommonName))
	default:
		n.Pass("certificate", fmt.Sprintf("the CA that pods have mounted trusts %s, until %s", address, chain[0].NotAfter.Format(time.DateOnly)))
	}
}

// readMountedCAs returns nil if no pod has any.
func (n *node) readMountedCAs(podsDir string) *x509.CertPool {
	files, _ := filepath.Glob(n.path(filepath.Join(podsDir, mountedCAs))) // a bad pattern matches none
	roots, found := x509.NewCertPool(), false
	for _, file := range files {
		text, _ := os.ReadFile(file) // the pod may have gone
		found = roots.AppendCertsFromPEM(text) || found
	}
	if !found {
		return nil
	}
	return roots
}

func fetchChain(ctx context.Context, address string) ([]*x509.Certificate, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var chain []*x509.Certificate
	conn, err := (&tls.Dialer{Config: &tls.Config{
		InsecureSkipVerify: true, //nolint:gosec // the chain is what is examined, and nothing is sent
		VerifyConnection: func(state tls.ConnectionState) error {
			chain = state.PeerCertificates
			return nil
		},
	}}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return chain, conn.Close()
}

// judgeChain goes by the node's clock, as pods do. Without roots it takes any issuer but the certificate itself.
func judgeChain(chain []*x509.Certificate, address string, roots *x509.CertPool) error {
	leaf := chain[0]
	if leaf.CheckSignature(leaf.SignatureAlgorithm, leaf.RawTBSCertificate, leaf.Signature) == nil {
		return errors.New("its certificate is self-signed")
	}
	host, _, _ := net.SplitHostPort(address) // it was dialled
	options := x509.VerifyOptions{DNSName: host, Roots: roots, Intermediates: x509.NewCertPool()}
	for _, intermediate := range chain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	if roots == nil {
		options.Roots = x509.NewCertPool()
		options.Roots.AddCert(leaf)
	}
	_, err := leaf.Verify(options)
	return err
}
