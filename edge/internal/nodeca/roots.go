package nodeca

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	rootsEntry = "roots"
	rootsRetry = 10 * time.Second
)

// Roots are the cluster's CAs, by which the edge knows a certificate that the kubelet has got for itself.
type Roots struct {
	// Fixed.
	store  *store.Store
	uplink *uplink.Uplink

	current atomic.Pointer[roots]
}

type roots struct {
	pool   *x509.CertPool
	signer uint64
}

// LoadRoots begins with the stored ones.
func LoadRoots(s *store.Store, u *uplink.Uplink) *Roots {
	r := &Roots{store: s, uplink: u}
	var stored protocol.Roots
	_ = json.Unmarshal(s.Entries(store.Node)[rootsEntry], &stored) // the cloud has them too
	r.adopt(&stored)
	return r
}

func (r *Roots) adopt(told *protocol.Roots) {
	next := &roots{pool: x509.NewCertPool(), signer: told.Signer}
	next.pool.AppendCertsFromPEM(told.PEM)
	r.current.Store(next)
}

// Pool is empty until the cloud has told. The caller must not change it.
func (r *Roots) Pool() *x509.CertPool { return r.current.Load().pool }

// Known says whether the cloud has told.
func (r *Roots) Known() bool { return r.current.Load().signer != 0 }

// Run asks for them whenever the cloud says that they have changed, until ctx ends.
func (r *Roots) Run(ctx context.Context) error {
	for ctx.Err() == nil {
		signer, replaced := r.uplink.Signer.Latest()
		var retry <-chan time.Time
		if signer != nil && signer.Sum != 0 && signer.Sum != r.current.Load().signer {
			if err := r.fetch(ctx); err != nil && !protocol.Unsupported.Is(err) {
				retry = time.After(rootsRetry)
			}
		}
		select {
		case <-replaced:
		case <-retry:
		case <-ctx.Done():
		}
	}
	return nil
}

func (r *Roots) fetch(ctx context.Context) error {
	told, err := uplink.Call[*protocol.Roots](ctx, r.uplink, &protocol.Trust{})
	if err != nil {
		if ctx.Err() == nil && !errors.Is(err, uplink.ErrOffline) {
			klog.ErrorS(err, "Cannot get the cluster's CAs")
		}
		return err
	}
	r.adopt(told)
	text, _ := json.Marshal(told) //nolint:errchkjson // plain fields only
	r.store.Save(store.Node, map[string][]byte{rootsEntry: text})
	return nil
}
