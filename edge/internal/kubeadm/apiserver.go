package kubeadm

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"time"

	kubeconfig "k8s.io/client-go/tools/clientcmd/api/v1"
	certutil "k8s.io/client-go/util/cert"
	"sigs.k8s.io/yaml"
)

const (
	// ownKubeconfig is kubeadm's, which the kubelet has without the drop-in.
	ownKubeconfig = "/etc/kubernetes/kubelet.conf"
	reachWait     = 20 * time.Second
)

// CheckAPIServer says whether a detached kubelet would reach the apiserver. Any answer will do, so it asks as nobody.
func (n Node) CheckAPIServer(ctx context.Context) error {
	text, err := os.ReadFile(n.path(ownKubeconfig))
	if err != nil {
		return err
	}
	var config kubeconfig.Config
	if yaml.Unmarshal(text, &config) != nil || len(config.Clusters) != 1 {
		return fmt.Errorf("%s is not as kubeadm writes it", ownKubeconfig)
	}
	if _, valid := n.ownCertificate(); !valid && bytes.Contains(text, []byte(CertificateFile)) {
		return fmt.Errorf("%s is missing or has expired; behind the edge, the kubelet gets a new one when the link is up", CertificateFile)
	}
	cluster := config.Clusters[0].Cluster
	roots, err := certutil.NewPoolFromBytes(cluster.CertificateAuthorityData)
	if err != nil {
		return fmt.Errorf("%s: %w", ownKubeconfig, err)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, cluster.Server+"/livez", nil)
	if err != nil {
		return err
	}
	client := http.Client{Timeout: reachWait, Transport: &http.Transport{
		Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true,
		TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots, ServerName: cluster.TLSServerName},
	}}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	return response.Body.Close()
}
