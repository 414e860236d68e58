package metaserver

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/munnerz/goautoneg"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const aggregatedKind = "APIGroupDiscoveryList"

// document serves discovery and the version from the node's copy, and forwards other paths.
func (c *call) document() error {
	path := strings.TrimSuffix(c.r.URL.Path, "/")
	root := path == "/api" || path == "/apis"
	schema := path == "/openapi/v2" || path == "/openapi/v3" || strings.HasPrefix(path, "/openapi/v3/")
	if !root && !schema && path != "/version" && !strings.HasPrefix(path, "/api/") && !strings.HasPrefix(path, "/apis/") {
		return c.forward(nil)
	}
	if c.credential == (authn.Credential{}) {
		return c.forward(apierrors.NewUnauthorized("Unauthorized"))
	}
	if schema {
		return c.openAPI()
	}
	if _, err := c.authorize("", nil, !c.Discovery.Empty()); err != nil {
		return err
	}
	// A client that reads one group's document again may be waiting for a new CRD.
	refreshed := c.Discovery.Refresh(c.ctx())
	if refreshed != nil && c.Discovery.Empty() {
		return c.forward(refreshed)
	}
	format, contentType := render.Plain(c.r, ""), runtime.ContentTypeJSON
	if root && wantsAggregated(c.r) && c.Discovery.Get(path, protocol.AggregatedDiscovery) != nil {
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
	if !c.Uplink.Online() {
		c.warnStale(c.lastHeard())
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
	if c.Discovery.Lists(strings.TrimPrefix(path, "/apis/")) {
		return c.forward(errors.New("the node has no copy of this group's discovery"))
	}
	// Offline the node denies what its copy lacks, so a new group must be in the copy before a caller hears of it.
	relayOnceCopied := func(response *source.Response) {
		if response.Status == http.StatusOK {
			c.Discovery.Await(c.ctx(), path)
		}
		c.relay(response)
	}
	return c.forwardWith(relayOnceCopied, noSuchResource())
}
