// Package endpoint says where a cloud is, and how a client knows that it has reached the right one.
package endpoint

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const defaultPort = "10010"

// ErrOtherCloud means that the server's certificate is not from the expected CA.
var ErrOtherCloud = errors.New("the server is not the cloud that this node trusts")

// Parse takes a host with or without scheme and port, and returns host and port.
func Parse(text string) (string, error) {
	text = strings.TrimSpace(text)
	if ip, err := netip.ParseAddr(text); err == nil {
		return net.JoinHostPort(ip.String(), defaultPort), nil
	}
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	u, err := url.Parse(text)
	switch {
	case err != nil || u.Hostname() == "" || u.User != nil || strings.Trim(u.Path, "/") != "" || u.RawQuery != "":
		return "", errors.New("expected HOST or HOST:PORT")
	case u.Scheme != "https" && u.Scheme != "wss":
		return "", errors.New("the link is always encrypted: use https://, wss:// or no scheme")
	case u.Port() == "":
		return net.JoinHostPort(u.Hostname(), defaultPort), nil
	}
	if port, err := strconv.ParseUint(u.Port(), 10, 16); err != nil || port == 0 {
		return "", errors.New("the port must be between 1 and 65535")
	}
	return u.Host, nil
}

// OnThisMachine returns the address at which a process on the same machine reaches a listener's.
func OnThisMachine(listen string) string {
	host, port, err := net.SplitHostPort(listen)
	if err == nil && (host == "" || net.ParseIP(host).IsUnspecified()) {
		return net.JoinHostPort("127.0.0.1", port)
	}
	return listen
}

// TLSConfig is that of a client which talks only to the cloud whose CA has a pin, by any name or address.
func TLSConfig(pin string, certificates ...tls.Certificate) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: certificates,
		InsecureSkipVerify: true, //nolint:gosec // VerifyConnection checks the pin instead of the host name
		VerifyConnection:   func(state tls.ConnectionState) error { return verify(state.PeerCertificates, pin) },
	}
}

func verify(chain []*x509.Certificate, pin string) error {
	if len(chain) != 2 || protocol.Pin(chain[1]) != pin {
		return ErrOtherCloud
	}
	roots := x509.NewCertPool()
	roots.AddCert(chain[1])
	// A node may boot with any time on its clock, and the pin says more than dates could.
	_, err := chain[0].Verify(x509.VerifyOptions{Roots: roots, DNSName: protocol.ServerName, CurrentTime: chain[0].NotBefore.Add(time.Second)})
	if err != nil {
		return fmt.Errorf("%w: %w", ErrOtherCloud, err)
	}
	return nil
}
