package metaserver

import (
	"fmt"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	utilnet "k8s.io/apimachinery/pkg/util/net"

	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/selfreview"
	"github.com/metarelay/metarelay/edge/internal/source"
)

// maxReview bounds a review that the node answers itself. The apiserver gets larger ones too.
const maxReview = 64 << 10

// offlinePaths are those that every known caller may get in an outage, as RBAC would name them.
var offlinePaths = []string{
	"/api", "/api/*", "/apis", "/apis/*", "/healthz", "/livez", "/openapi/v2", "/openapi/v3", "/openapi/v3/*", "/readyz", "/version", "/version/",
}

// selfReview answers a caller's question about its own identity or rights.
func (c *call) selfReview(kind selfreview.Kind) error {
	body, err := c.peekBody(maxReview)
	if err != nil {
		return err
	}
	request := selfreview.Request{Kind: kind, ContentType: c.r.Header.Get("Content-Type"), Query: c.r.URL.Query(), Body: body}
	return c.forwardOrAnswer(c.learnUser, func(outage error) error { return c.reviewOffline(request, outage) })
}

func (c *call) learnUser(response *source.Response, body []byte) {
	if info := selfreview.UserIn(body); info != nil && response.Status == http.StatusCreated {
		c.Gate.LearnUser(c.ctx(), c.credential, info)
	}
}

func (c *call) reviewOffline(request selfreview.Request, outage error) error {
	caller, err := c.offlineCaller(outage)
	switch {
	case err != nil:
		return err
	case c.user == "":
		return apierrors.NewUnauthorized("Unauthorized")
	case len(request.Body) > maxReview:
		return apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("offline, the limit for a review is %d", maxReview))
	}
	if err := render.RouteDocument(c.r); err != nil {
		return err
	}
	reviewer := selfreview.Reviewer{Caller: caller, Outage: outage, ClusterScoped: c.Discovery.ClusterScoped, Paths: offlinePaths}
	answer, err := reviewer.Answer(request)
	if err != nil {
		return err
	}
	format := render.Plain(c.r, "")
	body, err := format.Document(answer.JSON)
	if err != nil {
		return err
	}
	c.warnStale(c.Discovery.CurrentAt())
	for _, text := range answer.Warnings {
		if warning, err := utilnet.NewWarningHeader(299, "-", text); err == nil {
			c.w.Header().Add("Warning", warning)
		}
	}
	c.answers.WithLabelValues("node").Inc()
	c.respond(http.StatusCreated, format.ContentType(), body)
	return nil
}
