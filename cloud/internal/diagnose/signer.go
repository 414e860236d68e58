package diagnose

import (
	"context"
	"errors"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/certify"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
)

// signerWait is far above what a signer that runs takes.
const signerWait = 15 * time.Second

func (i *installation) trySigner(ctx context.Context) {
	const remedy = "See \"Clusters that need a setting\" in docs/security.md. Nodes can have a --tls-cert-file instead, with --controllers=*,-serving-certificates here."
	if i.controllers.Off(controllers.ServingCertificates) != nil {
		i.Skip("certificate", "the cloud gets nodes none, by its --controllers")
		return
	}
	ctx, cancel := context.WithTimeout(ctx, signerWait)
	defer cancel()
	signer := &certify.Signer{Cluster: i.kube, Namespace: i.config.SystemNamespace, Name: i.config.ServingSigner, RelayCA: func() string { return "" }}
	switch err := signer.Try(ctx); {
	case err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded):
		i.Fail("certificate", signer.Name+" has not signed an approved request in "+signerWait.String()+", so pods will not trust the nodes", remedy)
	case err != nil:
		i.Fail("certificate", err.Error(), remedy)
	default:
		i.Pass("certificate", signer.Name+" signs the nodes' serving certificates")
	}
}
