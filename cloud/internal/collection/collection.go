// Package collection is the cloud's client of one resource. It describes, lists and watches that as
// JSON, which it does not decode, and makes no call while the apiserver has asked it to wait.
package collection

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/internal/jsonlist"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Target is a resource, in one namespace if the cloud is confined.
type Target struct {
	GVR       schema.GroupVersionResource
	Namespace string
}

// Collection is the objects of a target.
type Collection struct {
	Target
	cluster  *cluster.Cluster
	limits   reach.Limits
	throttle cluster.Throttle
	// acceptList and acceptObject are empty for whole objects.
	acceptList, acceptObject string
}

// New makes no call.
func New(c *cluster.Cluster, limits reach.Limits, target Target) *Collection {
	return &Collection{Target: target, cluster: c, limits: limits}
}

// OfMetadata returns a collection whose objects have nothing but their metadata.
func OfMetadata(c *cluster.Cluster, limits reach.Limits, target Target) *Collection {
	return &Collection{Target: target, cluster: c, limits: limits, acceptList: jsonlist.MetadataList, acceptObject: jsonlist.Metadata}
}

// ThrottledFor is the time for which every call fails at once, with the answer that asked for that.
func (c *Collection) ThrottledFor() time.Duration {
	left, _ := c.throttle.Left()
	return left
}

func (c *Collection) open(ctx context.Context, call cluster.Call) (*http.Response, error) {
	if _, err := c.throttle.Left(); err != nil {
		return nil, err
	}
	response, err := c.cluster.Open(ctx, call)
	c.throttle.Note(err)
	return response, err
}

func (c *Collection) read(ctx context.Context, call cluster.Call, limit int64) ([]byte, http.Header, error) {
	if _, err := c.throttle.Left(); err != nil {
		return nil, nil, err
	}
	body, header, err := c.cluster.Read(ctx, call, limit)
	c.throttle.Note(err)
	return body, header, err
}

func (c *Collection) get(ctx context.Context, path string, query url.Values, limit int64) ([]byte, error) {
	body, _, err := c.read(ctx, cluster.Call{Path: path, Query: query}, limit)
	return body, err
}

func (c *Collection) groupPath() string {
	if c.GVR.Group == "" {
		return path.Join("/api", c.GVR.Version)
	}
	return path.Join("/apis", c.GVR.Group, c.GVR.Version)
}

func (c *Collection) path() string {
	if c.Namespace != "" {
		return path.Join(c.groupPath(), "namespaces", c.Namespace, c.GVR.Resource)
	}
	return path.Join(c.groupPath(), c.GVR.Resource)
}

// Expires says whether the objects are on etcd leases. Those on one lease go in one transaction, and so at one version.
func (c *Collection) Expires() bool { return c.GVR.Resource == "events" }

// PermissionError says that the apiserver does not let the cloud read the resource. A caller may still be allowed to.
type PermissionError struct {
	// Confined says that the resource lies outside the namespaces to which the operator has confined the cloud.
	Confined bool
	refusal  error
}

func (e PermissionError) Error() string { return e.refusal.Error() }

// Unwrap returns a CloudForbidden.
func (e PermissionError) Unwrap() error { return e.refusal }

// refusal tells a node what an error of the apiserver means. notReady is what
// Cluster.Ready said before the call.
func (c *Collection) refusal(err, notReady error) error {
	_, refused := errors.AsType[*protocol.Refusal](err)
	switch {
	case err == nil:
		return nil
	case notReady != nil && (refused || apierrors.IsNotFound(err) || apierrors.IsForbidden(err)):
		return notReady
	case apierrors.IsNotFound(err):
		return protocol.NotFound.Because("the server could not find the requested resource")
	case apierrors.IsForbidden(err) && c.limits.Namespace(c.Namespace) != nil:
		return PermissionError{Confined: true, refusal: protocol.CloudForbidden.Because(fmt.Sprintf(
			"metarelay-cloud is confined by its --namespaces, and needs permission to list and watch %s in the whole cluster: %v", c.GVR.GroupResource(), err))}
	case apierrors.IsForbidden(err):
		return PermissionError{refusal: protocol.CloudForbidden.Because(fmt.Sprintf(
			"metarelay-cloud needs permission to list and watch %s: %v", c.GVR.GroupResource(), err))}
	}
	return err
}

func formatVersion(version uint64) string { return strconv.FormatUint(version, 10) }

func parseVersion(text string) (uint64, error) {
	version, err := record.ParseVersion(text)
	return version, unsupportedIf(err)
}

func parseObject(object []byte) (*record.Record, error) {
	if len(object) > protocol.MaxObject {
		return nil, unsupportedIf(fmt.Errorf("an object of %d bytes is %w", len(object), protocol.ErrTooLarge))
	}
	r, err := record.Parse(object)
	return r, unsupportedIf(err)
}

func unsupportedIf(err error) error {
	if err == nil {
		return nil
	}
	return protocol.Unsupported.Because(err.Error())
}
