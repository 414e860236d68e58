package certify

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// rootsConfigMap is in every namespace, and has the CAs that pods trust.
	rootsConfigMap = "kube-root-ca.crt"
	lookEvery      = 5 * time.Second
)

// Signer is who signs serving certificates, and what shows that the nodes need new ones.
type Signer struct {
	// Fixed.
	Cluster *cluster.Cluster
	// Namespace is one whose ConfigMaps the cloud may read.
	Namespace    string
	Name         string
	OmitLoopback bool
	// RelayCA returns the pin of the relay's own CA, which a rebuilt cluster has anew.
	RelayCA func() string

	current atomic.Pointer[trust]
}

// trust is the cluster's CAs at one time.
type trust struct {
	sum uint64
	// roots are those that pods have mounted, as PEM. They are empty if the cloud cannot read them.
	roots string
	// apiserverCA is from the cloud's kubeconfig.
	apiserverCA []byte
}

// Notice has a Sum of 0 until the CAs have been read.
func (s *Signer) Notice() *protocol.Signer {
	notice := &protocol.Signer{OmitLoopback: s.OmitLoopback}
	if t := s.current.Load(); t != nil {
		notice.Sum = t.sum
	}
	return notice
}

// Roots returns the cluster's CAs, as far as the cloud knows them.
func (s *Signer) Roots() (*protocol.Roots, error) {
	t := s.current.Load()
	if t == nil {
		return nil, protocol.Unavailable.Because("the cloud has not read the cluster's CAs yet")
	}
	all := t.roots
	if !strings.Contains(all, string(t.apiserverCA)) {
		all += "\n" + string(t.apiserverCA)
	}
	return &protocol.Roots{PEM: []byte(all), Signer: t.sum}, nil
}

// Run follows the cluster's CAs until ctx ends, and calls changed when there is a new Notice.
func (s *Signer) Run(ctx context.Context, changed func()) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		next, err := s.read(ctx)
		if err != nil {
			klog.V(1).InfoS("Cannot read the cluster's CAs", "cause", err.Error())
			return
		}
		before := s.current.Swap(next)
		if before != nil && before.sum == next.sum {
			return
		}
		if before != nil {
			klog.InfoS("A CA has changed; nodes will ask for new serving certificates")
		}
		changed()
	}, lookEvery)
	return nil
}

func (s *Signer) read(ctx context.Context) (*trust, error) {
	ctx, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
	defer cancel()
	notReady := s.Cluster.Ready(ctx)
	list, err := s.Cluster.Typed.CoreV1().ConfigMaps(s.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + rootsConfigMap})
	if err != nil && (notReady != nil || !apierrors.IsForbidden(err)) {
		return nil, err
	}
	t := &trust{}
	if err == nil && len(list.Items) > 0 {
		t.roots = list.Items[0].Data["ca.crt"]
	}
	t.apiserverCA = s.Cluster.Config.CAData
	if file := s.Cluster.Config.CAFile; file != "" {
		if t.apiserverCA, err = os.ReadFile(file); err != nil {
			return nil, err
		}
	}
	t.sum = protocol.DigestOf(fmt.Appendf(nil, "%q %v %q %q %q", s.Name, s.OmitLoopback, s.RelayCA(), t.roots, t.apiserverCA)).Hash()
	return t, nil
}

// sumOf returns the Sum that a certificate is good for. That is 0 if pods would not
// trust it, as when the CA has changed and its signer has not yet.
func (s *Signer) sumOf(chainPEM []byte) uint64 {
	t := s.current.Load()
	if t == nil {
		return 0
	}
	if err := s.trustedByPods(t, chainPEM); err != nil {
		klog.InfoS("Pods will not trust what the signer has signed; the node will ask again", "signer", s.Name, "cause", err.Error())
		return 0
	}
	return t.sum
}

// trustedByPods returns nil too where the cloud cannot tell. Another signer's CA may reach pods in another way.
func (s *Signer) trustedByPods(t *trust, chainPEM []byte) error {
	if s.Name != certificatesv1.KubeletServingSignerName || t.roots == "" {
		return nil
	}
	return verify(chainPEM, t.roots)
}

func (s *Signer) specOf(request []byte) certificatesv1.CertificateSigningRequestSpec {
	return certificatesv1.CertificateSigningRequestSpec{
		Request: request, SignerName: s.Name,
		Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, certificatesv1.UsageServerAuth},
	}
}

// keeps returns the Sum that a certificate of the first release's is good for, or 0. So an upgrade costs no new ones.
func (s *Signer) keeps(chainPEM []byte) uint64 {
	t := s.current.Load()
	if t == nil || s.Name != certificatesv1.KubeletServingSignerName || s.OmitLoopback || verify(chainPEM, cmp.Or(t.roots, string(t.apiserverCA))) != nil {
		return 0
	}
	return t.sum
}

func verify(chainPEM []byte, rootsPEM string) error {
	chain, err := certutil.ParseCertsPEM(chainPEM)
	if err != nil {
		return err
	}
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	options.Roots.AppendCertsFromPEM([]byte(rootsPEM))
	for _, intermediate := range chain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	_, err = chain[0].Verify(options)
	return err
}
