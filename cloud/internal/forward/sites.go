package forward

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/sites"
	"github.com/metarelay/metarelay/internal/limit"
)

const (
	// maxFiltered bounds an answer with endpoints that is read whole, which all but a watch are.
	maxFiltered = 128 << 20
	// So many lists are read at once, of all nodes and of one.
	listsRead, listsReadEach = 4, 1
	// So many are on their way to nodes.
	listsHeld, listsHeldEach = 256, 8
)

// confiner keeps other sites' endpoints out of forwarded answers.
type confiner struct {
	topology         *sites.Topology
	center           *dynamiccontroller.HandlerCenter
	reading, holding *limit.Turns
}

func newConfiner(topology *sites.Topology, center *dynamiccontroller.HandlerCenter) *confiner {
	return &confiner{topology: topology, center: center, reading: limit.NewTurns(listsRead, listsReadEach), holding: limit.NewTurns(listsHeld, listsHeldEach)}
}

// confinement is what is done about one request.
type confinement struct {
	*confiner
	info   *request.RequestInfo
	gvr    schema.GroupVersionResource
	filter sites.Filter
	// refused marks a write that goes as a dry run, so that only a caller who may make it learns why it cannot be made here.
	refused bool
}

// prepare changes a request so that its answer can be filtered. It returns nil if that needs no filter.
// A watch always does, since a Service may be annotated while it runs.
func (c *confiner) prepare(s *exchange.Stream, outgoing *http.Request, info *request.RequestInfo) (*confinement, *apierrors.StatusError) {
	if info == nil || info.Subresource != "" || outgoing.Method == http.MethodHead {
		return nil, nil
	}
	gvr := schema.GroupVersionResource{Group: info.APIGroup, Version: info.APIVersion, Resource: info.Resource}
	kind := sites.KindOf(gvr.GroupResource())
	if kind == sites.Other {
		return nil, nil
	}
	if err := c.topology.AwaitNamespace(s.Context(), info.Namespace); err != nil {
		return nil, apierrors.NewServiceUnavailable(err.Error())
	}
	if info.Verb == "watch" && outgoing.Header.Get("Upgrade") != "" {
		return nil, c.admitSocket(s)
	}
	if info.Verb != "watch" && !c.topology.InUse() {
		return nil, nil
	}
	plan := &confinement{confiner: c, info: info, gvr: gvr, filter: sites.Filter{Topology: c.topology, Kind: kind, Node: s.Node}}
	if info.Verb == "update" || info.Verb == "patch" {
		var err error
		if plan.refused, err = c.topology.Confined(s.Context(), collection.Target{GVR: gvr, Namespace: info.Namespace}, info.Name); err != nil {
			return nil, apierrors.NewServiceUnavailable("metarelay-cloud cannot read whether the object is confined to sites")
		}
	}
	plan.adapt(outgoing)
	return plan, nil
}

const noSockets = "metarelay-cloud forwards no watch of endpoints over a WebSocket while a Service is confined to sites: watch over HTTP"

// admitSocket lets a watch whose messages cannot be filtered run for as long as no Service has a rule.
func (c *confiner) admitSocket(s *exchange.Stream) *apierrors.StatusError {
	if c.topology.InUse() {
		return apierrors.NewBadRequest(noSockets)
	}
	go func() {
		if c.topology.AwaitUse(s.Context()) == nil {
			s.Refuse(errors.New(noSockets))
		}
	}()
	return nil
}

func (c *confinement) adapt(outgoing *http.Request) {
	// The answer must come in plain HTTP. The link compresses it anyway.
	for _, name := range []string{"Accept-Encoding", "Upgrade", "Connection"} {
		outgoing.Header.Del(name)
	}
	accepted := strings.Split(outgoing.Header.Get("Accept"), ",")
	if readable := slices.DeleteFunc(accepted, func(t string) bool { return strings.Contains(t, runtime.ContentTypeCBOR) }); len(readable) > 0 {
		outgoing.Header.Set("Accept", strings.Join(readable, ","))
	}
	query := outgoing.URL.Query()
	c.filter.Rows = metav1.IncludeObjectPolicy(query.Get("includeObject"))
	if slices.Contains([]metav1.IncludeObjectPolicy{"", metav1.IncludeNone, metav1.IncludeMetadata}, c.filter.Rows) && strings.Contains(outgoing.Header.Get("Accept"), "Table") {
		query.Set("includeObject", string(metav1.IncludeObject))
		outgoing.URL.RawQuery = query.Encode()
	}
	if c.refused {
		query.Set("dryRun", metav1.DryRunAll)
		outgoing.URL.RawQuery = query.Encode()
	}
}

// refusal returns the answer that the node gets in the apiserver's place, if any. That includes a conflict, after which a caller would try again.
func (c *confinement) refusal(response *http.Response) *apierrors.StatusError {
	if c == nil || !c.refused || response.StatusCode >= http.StatusMultipleChoices && response.StatusCode != http.StatusConflict {
		return nil
	}
	return apierrors.NewForbidden(c.gvr.GroupResource(), c.info.Name, errors.New(
		"its Service is confined to sites, so a write through a node would delete the other sites' endpoints: write it at the apiserver"))
}

// apply replaces the body of a response.
func (c *confinement) apply(ctx context.Context, response *http.Response) error {
	if c == nil || response.StatusCode >= http.StatusMultipleChoices {
		return nil
	}
	read := c.whole
	if c.info.Verb == "watch" {
		read = c.events
	}
	body, err := read(ctx, response)
	if err != nil {
		return err
	}
	response.Body = io.NopCloser(body)
	response.Header.Del("Content-Length")
	return nil
}

func (c *confinement) events(ctx context.Context, response *http.Response) (io.Reader, error) {
	if err := c.center.FollowSites(ctx, c.gvr, c.info.Namespace); err != nil {
		return nil, err
	}
	return c.filter.Events(ctx, response.Header.Get("Content-Type"), response.Body)
}

func (c *confinement) whole(ctx context.Context, response *http.Response) (io.Reader, error) {
	if c.info.Verb == "list" || c.info.Verb == "deletecollection" {
		sent, err := c.holding.Take(ctx, c.filter.Node)
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, sent)
		filtered, err := c.reading.Take(ctx, c.filter.Node)
		if err != nil {
			return nil, err
		}
		defer filtered()
	}
	answer, err := io.ReadAll(io.LimitReader(response.Body, maxFiltered+1))
	if err != nil {
		return nil, fmt.Errorf("the apiserver's answer broke off: %w", err)
	}
	if len(answer) > maxFiltered {
		return nil, fmt.Errorf("metarelay-cloud confines no list of over %d MiB to a site: ask for pages", maxFiltered>>20)
	}
	answer, err = c.filter.Answer(ctx, response.Header.Get("Content-Type"), answer)
	return bytes.NewReader(answer), err
}
