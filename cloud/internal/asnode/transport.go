package asnode

import (
	"context"
	"crypto/tls"
	"net/http"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/cloud/internal/access"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

// transportWith makes a transport of its own, since client-go would keep one for ever for each certificate.
func transportWith(config *rest.Config, pair *tls.Certificate) (http.RoundTripper, error) {
	settings, err := rest.TLSConfigFor(rest.AnonymousClientConfig(config))
	if err != nil {
		return nil, err
	}
	if settings == nil {
		settings = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	settings.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	return utilnet.SetTransportDefaults(&http.Transport{TLSClientConfig: settings, Proxy: config.Proxy, DialContext: config.Dial, DisableCompression: true}), nil
}

func mayImpersonate(ctx context.Context, c *cluster.Cluster, node string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	user := access.NodeUser(node)
	needed := []authorizationv1.ResourceAttributes{{Verb: "impersonate", Resource: "users", Name: user.Username}}
	for _, group := range user.Groups {
		needed = append(needed, authorizationv1.ResourceAttributes{Verb: "impersonate", Resource: "groups", Name: group})
	}
	for _, attributes := range needed {
		question := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &attributes}}
		answer, err := c.Typed.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, question, metav1.CreateOptions{})
		if err != nil || !answer.Status.Allowed {
			return false, err
		}
	}
	return true, nil
}
