package catalog

import (
	"context"
	"errors"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/edge/internal/usage"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

var errNoGrant = protocol.GrantRefused.Because("no caller on this node may read the whole view")

// cloud is a mirror's upstream: the link, on the grant of any caller who may read the view.
type cloud struct {
	view   *view
	mirror *mirror.Mirror
	// grant is that of the last subscription.
	grant []byte
}

func (c *cloud) Available() (bool, <-chan struct{}) {
	link, changed := c.view.catalog.options.Uplink.State()
	return link.Online(), changed
}

func (c *cloud) Subscribe(ctx context.Context, request *protocol.Subscribe) (mirror.Stream, error) {
	v, options := c.view, &c.view.catalog.options
	c.grant = options.Grants.For(v.scope)
	if c.grant == nil && v.held() {
		if err := options.AsNode(ctx, v.scope); err != nil {
			return nil, err
		}
		c.grant = options.Grants.For(v.scope)
	}
	if c.grant == nil {
		return nil, errNoGrant
	}
	request.Grant = c.grant
	request.Present = v.needsPresent()
	stream, err := options.Uplink.OpenFor(ctx, usage.Account{Use: v.scope.String(), Caller: v.record().Waker}, request)
	if err != nil {
		return nil, err
	}
	return stream, nil
}

func (c *cloud) Explain(err error) mirror.Input {
	v, grants := c.view, c.view.catalog.options.Grants
	if protocol.Unavailable.Is(err) {
		grants.Unanswered(c.grant)
	}
	if protocol.EndsGrant(err) && c.grant != nil {
		grants.Refused(c.grant, v.scope, err)
		if grants.For(v.scope) != nil {
			return mirror.Input{Kind: mirror.Interrupted}
		}
		err = errNoGrant
	}
	_, refused := errors.AsType[*protocol.Refusal](err)
	switch {
	case errors.Is(err, uplink.ErrOffline) || protocol.Interrupted.Is(err):
		return mirror.Input{Kind: mirror.Interrupted}
	case v.stored() && (protocol.NotFound.Is(err) || protocol.Unsupported.Is(err)):
		return mirror.Input{Kind: mirror.GaveUp, Err: err}
	case !v.stored() && !v.held() && (refused && !c.mirror.Status().Staging || errors.Is(err, store.ErrWrite)):
		// There is nothing to keep, and the next reader tries again.
		return mirror.Input{Kind: mirror.GaveUp, Err: err}
	}
	return mirror.Input{Kind: mirror.Failed, Err: err}
}

// Confirm asks the apiserver, through the cloud, how far a view must be to have a scope's present state.
func (c *Catalog) Confirm(ctx context.Context, scope *selector.Selector) (*protocol.Confirmed, error) {
	grant := c.options.Grants.For(scope)
	if grant == nil {
		return nil, errNoGrant
	}
	return uplink.Call[*protocol.Confirmed](ctx, c.options.Uplink, &protocol.Confirm{Scope: scope.Scope(), Grant: grant})
}
