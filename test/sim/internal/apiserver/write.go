package apiserver

import (
	"encoding/json"
	"net/http"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func (c *call) serveCreate() error {
	o, err := parseObject(c.body)
	if err != nil {
		return err
	}
	o.meta.Namespace = c.Namespace
	if o, err = c.create(c.resource, o); err == nil {
		c.respond(http.StatusCreated, c.resource.typed(o))
	}
	return err
}

// serveUpdate takes every patch for a merge patch.
func (c *call) serveUpdate() error {
	o, err := c.update(c.resource, c.Namespace, c.Name, func(old *object) (*object, error) {
		if c.Verb == "update" {
			return parseObject(c.body)
		}
		merged, err := jsonpatch.MergePatch(old.item, c.body)
		if err != nil {
			return nil, err
		}
		return parseObject(merged)
	})
	if err == nil {
		c.respond(http.StatusOK, c.resource.typed(o))
	}
	return err
}

func (c *call) serveDelete() error {
	_, removed := c.remove(c.resource, c.Namespace, c.Name)
	if len(removed) == 0 {
		return apierrors.NewNotFound(c.resource.groupResource(), c.Name)
	}
	c.respond(http.StatusOK, encode(metav1.Status{
		TypeMeta: metav1.TypeMeta{Kind: "Status", APIVersion: "v1"}, Status: metav1.StatusSuccess,
		Details: &metav1.StatusDetails{Name: c.Name, Kind: c.Resource, UID: removed[0].meta.UID},
	}))
	return nil
}

// review takes a token for the name of its user.
func (c *call) review() error {
	if c.Resource == "subjectaccessreviews" {
		c.respond(http.StatusCreated, encode(authorizationv1.SubjectAccessReview{
			TypeMeta: metav1.TypeMeta{Kind: "SubjectAccessReview", APIVersion: "authorization.k8s.io/v1"},
			Status:   authorizationv1.SubjectAccessReviewStatus{Allowed: true, Reason: "RBAC: allowed by the model"},
		}))
		return nil
	}
	var review authenticationv1.TokenReview
	if err := json.Unmarshal(c.body, &review); err != nil {
		return err
	}
	review.Status.Authenticated = true
	review.Status.User = authenticationv1.UserInfo{Username: review.Spec.Token, Groups: []string{"system:authenticated"}}
	c.respond(http.StatusCreated, encode(review))
	return nil
}
