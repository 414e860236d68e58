// Package apiserver is a model of the part of kube-apiserver that the cloud calls, in JSON
// only. It allows everything to every token, and keeps the truth that the checkers need.
package apiserver

import (
	"errors"
	"io"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/metarelay/metarelay/test/internal/api"
)

// Server is one cluster.
type Server struct {
	storage   *storage
	documents map[string][]byte
}

// New returns an empty cluster, in which every namespace exists.
func New() *Server { return &Server{storage: newStorage(), documents: documents()} }

// Compact makes all versions but the latest too old to list or to watch from.
func (s *Server) Compact() { s.storage.compact() }

// Expire deletes objects of a core resource at one version, as the end of an etcd lease does. It returns that version and the names that existed.
func (s *Server) Expire(resource, namespace string, names ...string) (version uint64, expired []string) {
	version, removed := s.storage.remove(findResource("", resource), namespace, names...)
	for _, o := range removed {
		expired = append(expired, o.meta.Name)
	}
	return version, expired
}

// Truth calls each with every event that a core resource has had, and its time.
func (s *Server) Truth(resource string, each func(api.Event, time.Time)) {
	all := selection{resource: findResource("", resource)}
	for _, c := range s.storage.since(all.resource, 0).changes {
		kind, o := all.event(c)
		each(api.Event{Type: string(kind), Name: o.meta.Name, Version: c.version, Object: string(o.item)}, c.at)
	}
}

var requestInfo = &request.RequestInfoFactory{APIPrefixes: sets.NewString("api", "apis"), GrouplessAPIPrefixes: sets.NewString("api")}

// call is one request for a resource.
type call struct {
	*storage
	*request.RequestInfo
	path     *Path
	resource *resource
	w        http.ResponseWriter
	r        *http.Request
	body     []byte
}

// Handler serves those who come by a path.
func (s *Server) Handler(path *Path) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Only once the body is read does the server notice a client that gives up.
		body, err := io.ReadAll(r.Body)
		if err != nil || !path.Requests.pass(r.Context()) {
			panic(http.ErrAbortHandler)
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Audit-Id", "model")
		c := &call{storage: s.storage, path: path, w: w, r: r, body: body}
		if document := s.documents[r.URL.Path]; document != nil {
			c.respond(http.StatusOK, document)
		} else if err := c.serve(); err != nil {
			code, status := statusOf(err)
			c.respond(code, status)
		}
	})
}

func (c *call) serve() (err error) {
	if c.RequestInfo, err = requestInfo.NewRequestInfo(c.r); err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	if c.Resource == "tokenreviews" || c.Resource == "subjectaccessreviews" {
		return c.review()
	}
	c.resource = findResource(c.APIGroup, c.Resource)
	switch {
	case c.resource == nil || c.APIVersion != "v1" || c.Subresource != "":
		return apierrors.NewGenericServerResponse(http.StatusNotFound, "", schema.GroupResource{}, "", "", 0, false)
	case c.resource.forbidden:
		return apierrors.NewForbidden(c.resource.groupResource(), c.Name, errors.New("the model does not serve it"))
	}
	switch c.Verb {
	case "get":
		return c.serveGet()
	case "list":
		return c.serveList()
	case "watch":
		return c.serveWatch()
	case "create":
		return c.serveCreate()
	case "update", "patch":
		return c.serveUpdate()
	case "delete":
		return c.serveDelete()
	}
	return apierrors.NewMethodNotSupported(c.resource.groupResource(), c.Verb)
}

func (c *call) respond(code int, body []byte) {
	c.w.WriteHeader(code)
	_, _ = c.w.Write(body) // the client may have gone
}

func statusOf(err error) (code int, body []byte) {
	known, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		known = apierrors.NewBadRequest(err.Error())
	}
	status := known.Status()
	status.Kind, status.APIVersion = "Status", "v1"
	return int(status.Code), encode(status)
}
