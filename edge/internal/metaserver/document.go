package metaserver

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/munnerz/goautoneg"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/internal/issuer"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const aggregatedKind = "APIGroupDiscoveryList"

func isSchemaPath(path string) bool {
	return path == "/openapi/v2" || path == "/openapi/v3" || strings.HasPrefix(path, "/openapi/v3/")
}

func isRootPath(path string) bool { return path == "/api" || path == "/apis" }

func isDiscoveryPath(path string) bool {
	return isRootPath(path) || path == "/version" || strings.HasPrefix(path, "/api/") || strings.HasPrefix(path, "/apis/")
}

// document answers a GET of a path that is no resource's.
func (c *call) document() error {
	path := strings.TrimSuffix(c.r.URL.Path, "/")
	switch {
	case slices.Contains(issuer.Paths(), c.r.URL.Path):
		return c.issuerDocument()
	case !isSchemaPath(path) && !isDiscoveryPath(path):
		return c.forward(nil)
	case c.credential == authn.Credential{}:
		return c.forward(apierrors.NewUnauthorized("Unauthorized"))
	case isSchemaPath(path):
		return c.openAPI()
	}
	return c.discovery(path)
}

// discovery serves discovery and the version from the node's copy. If that may be behind, the apiserver is tried first.
func (c *call) discovery(path string) error {
	if _, err := c.authorize("", nil, !c.Discovery.Empty()); err != nil {
		return err
	}
	current := c.Discovery.Current(c.ctx(), path)
	switch {
	case c.Discovery.Empty():
		return c.forward(nil)
	case !current && c.Discovery.Get(path, runtime.ContentTypeJSON) != nil && c.tryAPIServer():
		return nil
	}
	return c.copiedDocument(path, current)
}

// tryAPIServer says whether it has passed on an answer that is better than an old copy.
func (c *call) tryAPIServer() bool {
	if c.Gate.Outage() != nil {
		return false
	}
	response, err := c.Upstream.Try(c.ctx(), c.request(), checkWait)
	if err != nil {
		return false
	}
	defer response.Close()
	if response.Status == http.StatusTooManyRequests {
		return false
	}
	c.relay(response)
	return true
}

func (c *call) copiedDocument(path string, current bool) error {
	format, contentType := render.Plain(c.r, ""), runtime.ContentTypeJSON
	// The apiserver aggregates "/api/", but not "/apis/".
	if isRootPath(path) && c.r.URL.Path != "/apis/" && wantsAggregated(c.r) && c.Discovery.Get(path, protocol.AggregatedDiscovery) != nil {
		format, contentType = render.Plain(c.r, aggregatedKind), protocol.AggregatedDiscovery
	}
	text := c.Discovery.Get(path, contentType)
	if text == nil {
		return c.missingDocument(path)
	}
	if contentType == protocol.AggregatedDiscovery {
		c.w.Header().Set("Cache-Control", "public")
	} else if err := render.RouteDocument(c.r); err != nil && path != "/version" {
		return c.forward(err)
	}
	if !current {
		c.warnStale(c.Discovery.CurrentAt())
	}
	c.answers.WithLabelValues("node").Inc()
	if path == "/version" {
		if err := render.Route(c.r, contentType); err != nil {
			return err
		}
		c.respond(http.StatusOK, contentType, render.Pieces{text})
		return nil
	}
	body, err := format.Document(text)
	if err != nil {
		return err
	}
	if contentType == protocol.AggregatedDiscovery {
		tag := fmt.Sprintf(`"%X"`, protocol.DigestOf(text).Hash())
		c.w.Header().Set("Etag", tag)
		c.w.Header().Set("Vary", "Accept")
		if c.r.Header.Get("If-None-Match") == tag {
			c.w.WriteHeader(http.StatusNotModified)
			return nil
		}
	}
	c.respond(http.StatusOK, format.ContentType()+strings.TrimPrefix(contentType, runtime.ContentTypeJSON), body)
	return nil
}

func (c *call) lastHeard() time.Time {
	if link, _ := c.Uplink.State(); !link.Heard.IsZero() {
		return link.Heard
	}
	return c.LastOnline
}

func wantsAggregated(r *http.Request) bool {
	for _, clause := range goautoneg.ParseAccept(r.Header.Get("Accept")) {
		if p := clause.Params; p["g"] == "apidiscovery.k8s.io" && p["v"] == "v2" && p["as"] == aggregatedKind {
			return true
		} else if p["as"] == "" {
			return false
		}
	}
	return false
}

// missingDocument tells a group that does not exist from one whose server did not answer the cloud.
func (c *call) missingDocument(path string) error {
	// Offline the node has only its copy, so a new document must be in there before a caller gets it.
	relayOnceCopied := func(response *source.Response) {
		if response.Status == http.StatusOK {
			c.Discovery.Await(c.ctx(), path)
		}
		c.relay(response)
	}
	group, version, _ := strings.Cut(strings.TrimPrefix(path, "/apis/"), "/")
	if c.Discovery.Lists(schema.GroupVersion{Group: group, Version: version}) {
		return c.forwardWith(relayOnceCopied, errors.New("the node has no copy of this group's discovery"))
	}
	return c.forwardWith(relayOnceCopied, noSuchResource())
}
