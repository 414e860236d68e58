package serving

import (
	"crypto/tls"
	"encoding/pem"
	"net"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/uplink"
)

const (
	signedFile = datadir.ServingKey
	// signerBlock follows the certificate and its key in that file. It has the Sum of the Signer that they are good for.
	signerBlock = "METARELAY SIGNER"
)

// Signed is a certificate from the cluster's signer, with one of the node's own for what that does not cover.
type Signed struct {
	// Fixed.
	dir       *datadir.Dir
	uplink    *uplink.Uplink
	node      string
	addresses []net.IP
	own       *tls.Certificate

	issued atomic.Pointer[issued]
}

type issued struct {
	pair   *tls.Certificate
	signer uint64
}

// LoadSigned reads or makes the certificates for loopback and the given addresses.
func LoadSigned(dir *datadir.Dir, u *uplink.Uplink, node string, addresses ...net.IP) (s *Signed, err error) {
	s = &Signed{dir: dir, uplink: u, node: node, addresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback}}
	for _, ip := range addresses {
		if !ip.IsUnspecified() && !slices.ContainsFunc(s.addresses, ip.Equal) {
			s.addresses = append(s.addresses, ip)
		}
	}
	if s.own, err = selfSigned(dir, s.addresses); err != nil {
		return nil, err
	}
	text, err := dir.Read(signedFile)
	if pair := parseFor(text, s.beyondLoopback()); pair != nil {
		s.issued.Store(&issued{pair, signerIn(text)})
	}
	return s, err
}

func (s *Signed) beyondLoopback() []net.IP {
	return slices.DeleteFunc(slices.Clone(s.addresses), net.IP.IsLoopback)
}

// signerIn returns 0 for a file that does not say.
func signerIn(text []byte) uint64 {
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == signerBlock {
			sum, _ := strconv.ParseUint(string(block.Bytes), 16, 64) // a damaged one is 0
			return sum
		}
	}
	return 0
}

func (s *Signed) store(chain, key []byte, signer uint64) error {
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return err
	}
	s.issued.Store(&issued{&pair, signer})
	stamp := pem.EncodeToMemory(&pem.Block{Type: signerBlock, Bytes: strconv.AppendUint(nil, signer, 16)})
	return s.dir.Write(signedFile, slices.Concat(chain, []byte("\n"), key, stamp))
}

// Get answers loopback with the node's own certificate if the signed one leaves it out.
func (s *Signed) Get(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	current := s.issued.Load()
	if current == nil {
		return s.own, nil
	}
	local, _ := hello.Conn.LocalAddr().(*net.TCPAddr)
	if local.IP.IsLoopback() && !slices.ContainsFunc(current.pair.Leaf.IPAddresses, net.IP.IsLoopback) {
		return s.own, nil
	}
	return current.pair, nil
}

// Expires returns when the signed certificate does.
func (s *Signed) Expires() time.Time {
	if current := s.issued.Load(); current != nil {
		return current.pair.Leaf.NotAfter
	}
	return time.Time{}
}
