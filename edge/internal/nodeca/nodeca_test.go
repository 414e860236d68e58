package nodeca

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"testing"
	"time"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/edge/internal/seal"
)

func load(t *testing.T, path string) *CA {
	dir, err := datadir.Open(path, seal.Key{})
	if err != nil {
		t.Fatal(err)
	}
	defer dir.Close()
	ca, err := Load(dir, "shop")
	if err != nil {
		t.Fatal(err)
	}
	return ca
}

func TestCAIsTheSameAfterARestart(t *testing.T) {
	path := t.TempDir()
	if first, second := load(t, path), load(t, path); !first.pair.Leaf.Equal(second.pair.Leaf) {
		t.Error("it is another")
	}
}

func TestKubeletsOwnCertificateExpiresOnlyWhileItCanBeRenewed(t *testing.T) {
	node, cluster, roots := load(t, t.TempDir()), load(t, t.TempDir()), x509.NewCertPool()
	roots.AddCert(cluster.pair.Leaf)
	key, _, err := identity.NewKey()
	if err != nil {
		t.Fatal(err)
	}
	issuedAt := time.Unix(2e9, 0)
	signer, _ := cluster.pair.PrivateKey.(*ecdsa.PrivateKey)
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{CommonName: "system:node:shop", Organization: []string{nodesGroup}}, NotBefore: issuedAt, NotAfter: issuedAt.Add(time.Hour),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, cluster.pair.Leaf, key.Public(), signer)
	if err != nil {
		t.Fatal(err)
	}
	leaf, _ := x509.ParseCertificate(der)
	for now, taken := range map[time.Time]bool{{}: true, issuedAt.Add(-time.Minute): true, issuedAt.Add(time.Minute): true, issuedAt.Add(2 * time.Hour): false} {
		if err := node.VerifyKubelet([]*x509.Certificate{leaf}, roots, now); (err == nil) != taken {
			t.Errorf("at %v: %v", now, err)
		}
	}
	if node.VerifyKubelet([]*x509.Certificate{leaf}, x509.NewCertPool(), time.Time{}) == nil {
		t.Error("any CA will do")
	}
}
