//go:build release

package release

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/metarelay/metarelay/test/internal/controlplane"
)

// staticUser has an opaque token and, unlike the administrator, only the rights that a test gives it.
const staticUser = "static"

var staticToken = rand.Text()

// startCluster starts a control plane that knows staticUser and signs serving certificates.
func startCluster(ctx context.Context, dir string) (p *controlplane.Plane, stop func(), err error) {
	p, err = controlplane.Start(ctx, dir, log.Printf)
	if err != nil {
		return nil, nil, err
	}
	defer func(started *controlplane.Plane) {
		if err != nil {
			started.Stop()
		}
	}(p)
	if err := addStaticUser(ctx, p); err != nil {
		return nil, nil, err
	}
	signer, err := p.ControllerManager(ctx, dir, p.Admin, "csrsigning")
	if err != nil {
		return nil, nil, err
	}
	stop = func() {
		signer.Kill()
		p.Stop()
	}
	return p, stop, signer.Launch()
}

// addStaticUser restarts the apiserver, which reads its tokens only once.
func addStaticUser(ctx context.Context, p *controlplane.Plane) error {
	path := filepath.Join(p.Dir, "tokens.csv")
	tokens, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path, fmt.Appendf(tokens, "%s,%s,%[2]s\n", staticToken, staticUser), 0o600); err != nil {
		return err
	}
	p.APIServer.Kill()
	return p.APIServer.Start(ctx)
}
