// Package nodeclient is how the edge's own jobs use the API: as the kubelet, through the same gate and router as any caller.
package nodeclient

import (
	"context"
	"io"
	"net/http"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/gate"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// maxAnswer is far above a token or an Event.
const maxAnswer = 1 << 20

// Kubelet is the kubelet's credential.
var Kubelet = authn.Credential{AsNode: true, Kubelet: true}

// Client reads and writes.
type Client struct {
	Gate   *gate.Gate
	Router *source.Router
}

func requestBy(credential authn.Credential, method, uri string) *source.Request {
	return &source.Request{
		Request: protocol.Request{
			Method: method, URI: uri, Header: http.Header{"Accept": {runtime.ContentTypeJSON}, "User-Agent": {"metarelay-edge"}},
			Token: credential.Token, AsNode: credential.AsNode, Kubelet: credential.Kubelet,
		},
		Client: "token " + credential.Token,
	}
}

// Do sends a request to the apiserver, and returns its JSON. A refusal of the apiserver's is a StatusError.
func (c *Client) Do(ctx context.Context, method, uri, contentType string, body []byte) ([]byte, error) {
	request := requestBy(Kubelet, method, uri)
	if body != nil {
		request.Body, request.Header["Content-Type"] = body, []string{contentType}
	}
	response, err := c.Router.Upstream.Send(ctx, request)
	if err != nil {
		return nil, err
	}
	defer response.Close()
	if response.Status >= http.StatusMultipleChoices {
		return nil, response.Failure()
	}
	return io.ReadAll(io.LimitReader(response.Body, maxAnswer))
}

func (c *Client) admit(ctx context.Context, credential authn.Credential, verb string, scope *selector.Selector) (*source.Read, *gate.Pass, error) {
	pass, err := c.Gate.Admit(ctx, credential, verb, scope)
	if err != nil {
		return nil, nil, err
	}
	return &source.Read{Scope: scope, Caller: pass.User, Request: requestBy(credential, http.MethodGet, scope.String())}, pass, nil
}

// verbFor is get for a scope of one name, since a kubelet may not list its claims and volumes.
func verbFor(scope *selector.Selector) string {
	if scope.Scope().Fields == selector.NameField+"="+scope.Exact(selector.NameField) {
		return "get"
	}
	return "list"
}

// Hold reads a scope as a caller would, and so has the node hold it on that caller's right.
func (c *Client) Hold(ctx context.Context, credential authn.Credential, scope *selector.Selector) error {
	read, _, err := c.admit(ctx, credential, verbFor(scope), scope)
	if err != nil {
		return err
	}
	answer, err := c.Router.List(ctx, read)
	if err == nil {
		answer.Close()
	}
	return err
}

// List passes the JSON of each object in a scope to visit, and returns their version.
func (c *Client) List(ctx context.Context, scope *selector.Selector, visit func(json []byte)) (uint64, error) {
	read, _, err := c.admit(ctx, Kubelet, verbFor(scope), scope)
	if err != nil {
		return 0, err
	}
	answer, err := source.Parsed{Router: c.Router}.List(ctx, read)
	if err != nil {
		return 0, err
	}
	defer answer.Close()
	for item, err := range answer.Objects.All {
		if err != nil {
			return 0, err
		}
		json, err := item.JSON()
		if err != nil {
			return 0, err
		}
		visit(json)
	}
	return answer.Objects.Version, nil
}
