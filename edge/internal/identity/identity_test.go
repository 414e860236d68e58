package identity

import (
	"cmp"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"testing"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// The node's clock is decades before the certificates, as after a boot in 1970, or decades after.
func TestCloudIsKnownByItsPinWhateverTheClockSays(t *testing.T) {
	key, _, err := NewKey()
	if err != nil {
		t.Fatal(err)
	}
	for _, years := range []int{56, -56} {
		issue := func(template, parent *x509.Certificate) *x509.Certificate {
			template.NotBefore, template.NotAfter = time.Now().AddDate(years, 0, 0), time.Now().AddDate(years+1, 0, 0)
			der, err := x509.CreateCertificate(rand.Reader, template, cmp.Or(parent, template), key.Public(), key)
			cert, unreadable := x509.ParseCertificate(der)
			if err := errors.Join(err, unreadable); err != nil {
				t.Fatal(err)
			}
			return cert
		}
		ca := issue(&x509.Certificate{Subject: pkix.Name{CommonName: "ca"}, IsCA: true, BasicConstraintsValid: true}, nil)
		chain := []*x509.Certificate{issue(&x509.Certificate{DNSNames: []string{protocol.ServerName}}, ca), ca}
		if _, err := VerifyCloud(chain, protocol.Pin(ca)); err != nil {
			t.Errorf("with the clock %d years off: %v", -years, err)
		}
		if _, err := VerifyCloud(chain, "another pin"); !errors.Is(err, ErrOtherCloud) {
			t.Errorf("another pin gives %v", err)
		}
	}
}
