package endpoint

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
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
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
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
		if err := verify(chain, protocol.Pin(ca)); err != nil {
			t.Errorf("with the clock %d years off: %v", -years, err)
		}
		if err := verify(chain, "another pin"); !errors.Is(err, ErrOtherCloud) {
			t.Errorf("another pin gives %v", err)
		}
	}
}

func TestCloudAddressIsTakenAsPeopleWriteIt(t *testing.T) {
	for text, want := range map[string]string{
		"cloud": "cloud:10010", " cloud:443 ": "cloud:443", "https://cloud/": "cloud:10010", "WSS://cloud:1": "cloud:1", "192.0.2.1": "192.0.2.1:10010", //nolint:gocritic // the spaces are what is tested
		"::1": "[::1]:10010", "[::1]": "[::1]:10010", "[2001:db8::1]:7": "[2001:db8::1]:7", "https://[::1]:7": "[::1]:7",
		"": "", "http://cloud": "", "cloud:0": "", "cloud:70000": "", "cloud:port": "", "cloud/path": "", "user@cloud": "",
	} {
		if got, err := Parse(text); got != want || (err == nil) != (want != "") {
			t.Errorf("%q gives %q, %v; want %q", text, got, err, want)
		}
	}
}
