// Package serving keeps the metaserver's certificate. That is the operator's, if
// there is one. Otherwise it is from the cluster's signer, which pods trust, and until there is that, the node's own.
package serving

import (
	"context"
	"crypto/tls"
	"time"
)

// Source is where the certificate comes from.
type Source interface {
	// Get is for tls.Config.GetCertificate.
	Get(*tls.ClientHelloInfo) (*tls.Certificate, error)
	// Expires returns the zero time while the certificate is the node's own.
	Expires() time.Time
	// Run keeps the certificate current until ctx ends.
	Run(context.Context) error
}
