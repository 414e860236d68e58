package prefetch

import (
	"context"
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/gate"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const attempts, retryAfter = 5, 5 * time.Second

func (p *Prefetcher) fetch(ctx context.Context, credential authn.Credential, scopes []protocol.Scope) (complete bool) {
	for failures := 0; len(scopes) > 0 && failures < attempts && p.Reach(ctx) == nil; {
		err := p.hold(ctx, credential, scopes[0])
		if denied, is := errors.AsType[*gate.Denied](err); is && denied.User == "" && denied.Unverified == nil {
			return false // the token is for another audience
		}
		if settled(err) {
			scopes = scopes[1:]
			continue
		}
		klog.V(1).InfoS("Cannot fetch what a reboot will need", "resource", scopes[0].Resource, "cause", err.Error())
		failures++
		select {
		case <-time.After(retryAfter):
		case <-ctx.Done():
		}
	}
	return len(scopes) == 0
}

// settled includes what the pod could not read either.
func settled(err error) bool {
	denied, is := errors.AsType[*gate.Denied](err)
	return err == nil || is && denied.Unverified == nil || protocol.NotFound.Is(err) || protocol.CloudForbidden.Is(err)
}

func (p *Prefetcher) hold(ctx context.Context, credential authn.Credential, scope protocol.Scope) error {
	parsed, err := selector.Parse(scope)
	if err != nil {
		return err
	}
	return p.Client.Hold(ctx, credential, parsed)
}

func (p *Prefetcher) read(ctx context.Context, scope protocol.Scope, visit func(json []byte)) error {
	parsed, err := selector.Parse(scope)
	if err != nil {
		return err
	}
	_, err = p.Client.List(ctx, parsed, visit)
	return err
}
