package metaserver

import (
	"net/http"

	"github.com/metarelay/metarelay/edge/internal/openapi"
	"github.com/metarelay/metarelay/edge/internal/render"
)

// openAPI has the apiserver say whether the node's copy is current, so a document crosses the link once.
func (c *call) openAPI() error {
	path, accept := c.r.URL.Path, c.r.Header.Get("Accept")
	held := c.OpenAPI.Get(path, accept)
	if _, err := c.authorize("", nil, held != nil); err != nil {
		return err
	}
	request, patience := c.request(), requestTimeout
	delete(request.Header, "If-Modified-Since")
	if delete(request.Header, "If-None-Match"); held != nil {
		request.Header["If-None-Match"], patience = []string{held.ETag}, tableWait
	}
	response, body, err := c.fetch(c.ctx(), request, patience)
	switch {
	case err != nil && held == nil:
		return err
	case err != nil:
		c.warnStale(c.lastHeard())
	case response.Status == http.StatusOK:
		header := http.Header(response.Header)
		held = &openapi.Entry{ETag: header.Get("Etag"), ContentType: header.Get("Content-Type"), Body: body}
		c.OpenAPI.Put(path, accept, held)
	case response.Status != http.StatusNotModified || held == nil:
		c.passOn(response, body)
		return nil
	}
	c.w.Header().Set("Vary", "Accept")
	if held.ETag != "" {
		if c.w.Header().Set("Etag", held.ETag); c.r.Header.Get("If-None-Match") == held.ETag {
			c.w.WriteHeader(http.StatusNotModified)
			return nil
		}
	}
	c.respond(http.StatusOK, held.ContentType, render.Pieces{held.Body})
	return nil
}
