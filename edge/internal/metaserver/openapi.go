package metaserver

import (
	"io"
	"net/http"
	"time"

	"github.com/metarelay/metarelay/edge/internal/openapi"
	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// checkWait is how long the apiserver gets to say whether the node's copy is current, and fetchWait to begin one that the node lacks.
const checkWait, fetchWait = 3 * time.Second, time.Minute

// fetch returns all of an answer or nothing.
func (c *call) fetch(request *source.Request, patience time.Duration) (*protocol.Response, []byte, error) {
	response, err := c.Upstream.Try(c.ctx(), request, patience)
	if err != nil {
		return nil, nil, err
	}
	defer response.Close()
	body, err := io.ReadAll(http.MaxBytesReader(nil, io.NopCloser(response.Body), protocol.MaxDownstream))
	return response.Response, body, err
}

// openAPI has the apiserver say whether the node's copy is current, so a document crosses the link once.
func (c *call) openAPI() error {
	path, accept := c.r.URL.Path, c.r.Header.Get("Accept")
	if _, err := c.authorize("", nil, c.OpenAPI.Has(path, accept)); err != nil {
		return err
	}
	if !c.schemas.take(c.ctx()) {
		return c.forward(nil)
	}
	defer c.schemas.giveBack()
	held := c.OpenAPI.Get(path, accept)
	request, patience := c.request(), fetchWait
	delete(request.Header, "If-Modified-Since")
	if delete(request.Header, "If-None-Match"); held != nil {
		request.Header["If-None-Match"], patience = []string{held.ETag}, checkWait
	}
	response, body, err := c.fetch(request, patience)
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
		c.adoptHeader(response)
		c.w.Header().Del("Content-Length")
		c.schemas.send(func() { c.respond(response.Status, c.w.Header().Get("Content-Type"), render.Pieces{body}) })
		return nil
	}
	c.w.Header().Set("Vary", "Accept")
	if held.ETag != "" {
		if c.w.Header().Set("Etag", held.ETag); c.r.Header.Get("If-None-Match") == held.ETag {
			c.w.WriteHeader(http.StatusNotModified)
			return nil
		}
	}
	c.schemas.send(func() { c.respond(http.StatusOK, held.ContentType, render.Pieces{held.Body}) })
	return nil
}
