package edge

import (
	"crypto/tls"
	"crypto/x509"
	"net/netip"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/nodeca"
	"github.com/metarelay/metarelay/edge/internal/passthrough"
	"github.com/metarelay/metarelay/edge/internal/serving"
	"github.com/metarelay/metarelay/edge/internal/uplink"
)

func (n *node) loadCertificates(up *uplink.Uplink) (serving.Source, error) {
	if n.TLSCertFile != "" {
		return serving.LoadFiles(n.TLSCertFile, n.TLSPrivateKeyFile)
	}
	return serving.LoadSigned(n.dir, up, n.NodeName, n.served...)
}

// tlsConfig returns that of one HTTPS server. k may be nil.
func tlsConfig(usual serving.Source, k *kubelet) *tls.Config {
	if k == nil {
		return &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: usual.Get}
	}
	h := &handshakes{kubelet: k, usual: usual, own: k.ca.Serving(k.address.Addr()), seldom: rate.Sometimes{Interval: time.Minute}}
	// Only here is a client certificate taken, and a session that was begun here is resumed nowhere else.
	forKubelet := &tls.Config{
		MinVersion: tls.VersionTLS13, GetCertificate: h.forKubelet, NextProtos: []string{"h2", "http/1.1"},
		ClientAuth: tls.RequestClientCert, VerifyConnection: h.verifyKubelet, SessionTicketsDisabled: true,
	}
	return &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: h.forOthers, GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if hello.ServerName == nodeca.KubeletServerName {
			return forKubelet, nil
		}
		return nil, nil
	}}
}

// handshakes decides, on a node with its own CA, which certificate a client is shown, and whether it is the kubelet.
type handshakes struct {
	*kubelet
	usual  serving.Source
	own    *nodeca.Serving
	seldom rate.Sometimes
}

func (h *handshakes) forKubelet(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return h.own.For("", netip.Addr{})
}

// verifyKubelet lets a client without a certificate in, as anybody. In an outage the kubelet cannot renew its own, so dates do not count.
func (h *handshakes) verifyKubelet(state tls.ConnectionState) error {
	if len(state.PeerCertificates) == 0 {
		return nil
	}
	var now time.Time
	if !h.access.contact.IsLost() {
		now = h.access.contact.Now()
	}
	err := h.ca.VerifyKubelet(state.PeerCertificates, h.roots.Pool(), now)
	// Until the cloud has told the cluster's CAs, that is to be expected.
	if err != nil && h.roots.Known() {
		h.seldom.Do(func() { klog.ErrorS(err, "Refused a client that calls as the kubelet") })
	}
	return err
}

// forOthers keeps to the usual certificate wherever that does: it is the one that a client without the node's CA trusts.
func (h *handshakes) forOthers(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	usual, err := h.usual.Get(hello)
	if err != nil {
		return nil, err
	}
	local, remote := passthrough.AddressOf(hello.Conn.LocalAddr()), passthrough.AddressOf(hello.Conn.RemoteAddr())
	service := h.Overlays.KnownServiceAddress().Addr()
	switch {
	case nodeca.NamesAPIServer(hello.ServerName) || local == service:
	case local != h.address.Addr() || h.podsTrust(usual) || h.passthrough.Predates(remote):
		return usual, nil
	}
	return h.own.For(hello.ServerName, service)
}

// podsTrust goes by the node's clock, as they do.
func (h *handshakes) podsTrust(pair *tls.Certificate) bool {
	options := x509.VerifyOptions{Roots: h.roots.Pool(), Intermediates: x509.NewCertPool(), DNSName: h.address.Addr().String()}
	for _, der := range pair.Certificate[1:] {
		if intermediate, err := x509.ParseCertificate(der); err == nil {
			options.Intermediates.AddCert(intermediate)
		}
	}
	_, err := pair.Leaf.Verify(options)
	return err == nil
}
