package collection

import (
	"context"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/jsonlist"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Schema returns a text that changes when stored objects may read differently, which no event tells: a CRD's
// generation, or the release of the apiserver. It is empty if the cloud has no way to know.
func (c *Collection) Schema(ctx context.Context, resource *protocol.Resource) (string, error) {
	if !resource.Custom {
		version, err := c.get(ctx, "/version", nil, protocol.MaxObject)
		return gjson.GetBytes(version, "gitVersion").Str, unlessWithheld(err)
	}
	crd, _, err := c.read(ctx, cluster.Call{Path: c.crdPath(), Accept: jsonlist.Metadata}, protocol.MaxObject)
	if !withheld(err) {
		return gjson.GetBytes(crd, "metadata.[uid,generation]").Raw, err
	}
	return c.openAPITag(ctx)
}

// openAPITag is for a cloud that may not get CRDs. Everybody may get the OpenAPI document, which has their defaults.
func (c *Collection) openAPITag(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	response, err := c.open(ctx, cluster.Call{Path: "/openapi/v3" + c.groupPath()})
	if err != nil {
		return "", unlessWithheld(err)
	}
	defer response.Body.Close()
	return response.Header.Get("Etag"), nil
}

func (c *Collection) crdPath() string {
	return "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/" + c.GVR.GroupResource().String()
}

func withheld(err error) bool { return apierrors.IsForbidden(err) || apierrors.IsNotFound(err) }

func unlessWithheld(err error) error {
	if withheld(err) {
		return nil
	}
	return err
}
