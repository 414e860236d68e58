package metaserver

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/internal/issuer"
)

// issuerDocument answers a read of the token issuer's keys or configuration.
func (c *call) issuerDocument() error {
	return c.forwardOrAnswer(c.learnIssuerRead, c.copiedIssuerDocument)
}

func (c *call) learnIssuerRead(response *source.Response, body []byte) {
	switch {
	case response.Status == http.StatusOK:
		c.Gate.LearnIssuerRead(c.ctx(), c.credential, c.r.URL.Path, body)
	// A token that is not accepted has no rights to learn of.
	case response.Status == http.StatusForbidden || response.Status == http.StatusUnauthorized && c.credential.Token == "":
		c.Gate.LearnIssuerRead(c.ctx(), c.credential, c.r.URL.Path, nil)
	}
}

func (c *call) copiedIssuerDocument(outage error) error {
	path := c.r.URL.Path
	body := c.Discovery.Get(strings.TrimSuffix(path, "/"), runtime.ContentTypeJSON)
	if body == nil {
		return outage
	}
	caller, err := c.offlineCaller(outage)
	switch {
	case err != nil:
		return err
	case slices.Contains(caller.IssuerPaths, path):
	case c.user == "":
		return apierrors.NewUnauthorized("Unauthorized")
	default:
		return apierrors.NewForbidden(schema.GroupResource{}, "",
			fmt.Errorf("User %q cannot get path %q: metarelay does not know of such a right and cannot ask: %w", c.user, path, outage)) //nolint:staticcheck // the apiserver's words
	}
	if err := render.Route(c.r, issuer.ContentType(path)); err != nil && c.r.Header.Get("Accept") != "" {
		return err
	}
	c.warnStale(c.Discovery.CurrentAt())
	// Verifiers of tokens go by this header, and without it would read the keys for each token.
	c.w.Header().Set("Cache-Control", issuer.CacheControl)
	c.answers.WithLabelValues("node").Inc()
	c.respond(http.StatusOK, issuer.ContentType(path), render.Pieces{body})
	return nil
}
