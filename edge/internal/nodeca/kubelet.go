package nodeca

import (
	"bytes"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/renameio/v2"
	kubeconfig "k8s.io/client-go/tools/clientcmd/api/v1"
	"k8s.io/klog/v2"
	"sigs.k8s.io/yaml"
)

// KubeletServerName is the name that the kubelet asks the edge for. No other client is asked for a certificate.
const KubeletServerName = "kubelet.metarelay.internal"

// PreparedPath tells a client with the kubelet's certificate whether the edge has fetched what an offline reboot needs.
const PreparedPath = "/metarelay/prepared"

const (
	nodesGroup   = "system:nodes"
	backupSuffix = ".before-metarelay"
)

func (ca *CA) user() string { return "system:node:" + ca.node }

// WriteKubeconfig replaces a file with one that leads a kubelet to the edge, and that only this user can read.
// It has a certificate and no token, since a kubelet that rotates its own drops every other credential.
func (ca *CA) WriteKubeconfig(path, server string) error {
	certificate, key, err := issue(&x509.Certificate{
		Subject:  pkix.Name{CommonName: ca.user(), Organization: []string{nodesGroup}},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, ca)
	if err != nil {
		return err
	}
	const name = "metarelay"
	text, err := yaml.Marshal(kubeconfig.Config{
		Kind: "Config", APIVersion: "v1", CurrentContext: name,
		Clusters:  []kubeconfig.NamedCluster{{Name: name, Cluster: kubeconfig.Cluster{Server: server, TLSServerName: KubeletServerName, CertificateAuthorityData: ca.PEM()}}},
		AuthInfos: []kubeconfig.NamedAuthInfo{{Name: name, AuthInfo: kubeconfig.AuthInfo{ClientCertificateData: certificate, ClientKeyData: key}}},
		Contexts:  []kubeconfig.NamedContext{{Name: name, Context: kubeconfig.Context{Cluster: name, AuthInfo: name}}},
	})
	if err != nil {
		return err
	}
	present, _ := os.ReadFile(path) // as a rule there is none, or the last start's
	if len(present) > 0 && !bytes.Contains(present, []byte(KubeletServerName)) {
		klog.InfoS("Keeping the kubeconfig that was there", "file", path+backupSuffix)
		if err := os.Rename(path, path+backupSuffix); err != nil {
			return err
		}
	}
	err = writePrivate(path, text)
	// A disk that is full or read-only must not keep the node from booting.
	if err != nil && bytes.Contains(present, []byte(base64.StdEncoding.EncodeToString(ca.PEM()))) && bytes.Contains(present, []byte(server+"\n")) {
		return nil
	}
	return err
}

func writePrivate(path string, text []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	file, err := renameio.NewPendingFile(path, renameio.WithStaticPermissions(0o600), renameio.WithPermissions(0o600), renameio.WithTempDir(filepath.Dir(path)))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }() // it does nothing after the replacement
	if _, err := file.Write(text); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// VerifyKubelet takes the certificate of the kubeconfig, and one that the cluster has signed for this node's kubelet.
// With the zero time, dates do not count.
func (ca *CA) VerifyKubelet(chain []*x509.Certificate, cluster *x509.CertPool, now time.Time) error {
	if len(chain) == 0 {
		return errors.New("the client has no certificate")
	}
	leaf := chain[0]
	if leaf.Subject.CommonName != ca.user() || !slices.Contains(leaf.Subject.Organization, nodesGroup) {
		return fmt.Errorf("the client's certificate is for %q, and this is %s", leaf.Subject.CommonName, ca.user())
	}
	options := x509.VerifyOptions{Roots: cluster.Clone(), Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}, CurrentTime: now}
	options.Roots.AddCert(ca.pair.Leaf)
	for _, intermediate := range chain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	if now.IsZero() || now.Before(leaf.NotBefore) {
		options.CurrentTime = time.Unix((leaf.NotBefore.Unix()+leaf.NotAfter.Unix())/2, 0)
	}
	_, err := leaf.Verify(options)
	return err
}
