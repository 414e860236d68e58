package collection

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// A new CRD is served a moment before discovery has it.
const (
	discoveryTries = 10
	discoveryPause = 100 * time.Millisecond
)

// Describe asks the apiserver what the resource is, and whether the cloud can follow it.
func (c *Collection) Describe(ctx context.Context) (*protocol.Resource, error) {
	notReady := c.cluster.Ready(ctx)
	resource, err := c.inspect(ctx)
	err = c.refusal(err, notReady)
	if refusal, ok := errors.AsType[*protocol.Refusal](err); ok && refusal.Reason == protocol.NotFound {
		_, lookup := c.crd(ctx)
		refusal.Deleted = apierrors.IsNotFound(lookup)
	}
	return resource, err
}

func (c *Collection) crd(ctx context.Context) ([]byte, error) {
	return c.get(ctx, c.crdPath(), nil, protocol.MaxObject)
}

func (c *Collection) inspect(ctx context.Context) (*protocol.Resource, error) {
	found, err := c.discover(ctx)
	for try := 1; apierrors.IsNotFound(err) && try < discoveryTries; try++ {
		if _, _, err := c.sample(ctx); withheld(err) {
			break
		}
		time.Sleep(discoveryPause)
		found, err = c.discover(ctx)
	}
	if err != nil {
		return nil, err
	}
	if !slices.Contains(found.Verbs, "list") || !slices.Contains(found.Verbs, "watch") {
		return nil, protocol.Unsupported.Because(c.GVR.GroupResource().String() + " cannot be watched")
	}
	if err := c.limits.Namespace(c.Namespace); err != nil && found.Namespaced {
		return nil, err
	}
	if err := c.refuseAggregated(ctx); err != nil {
		return nil, err
	}
	sample, header, err := c.sample(ctx)
	if err != nil {
		return nil, err
	}
	resource := &protocol.Resource{
		Kind: found.Kind, ListKind: gjson.GetBytes(sample, "kind").Str, Namespaced: found.Namespaced,
		// Only custom resources are written with their keys in alphabetical order.
		Custom:   bytes.HasPrefix(sample, []byte(`{"apiVersion"`)),
		Warnings: header.Values("Warning"),
	}
	candidates := builtInFields[c.GVR.GroupResource().String()]
	if resource.Custom {
		if candidates, err = c.readCRD(ctx, resource); err != nil {
			return nil, err
		}
	}
	resource.Fields, err = c.acceptedFields(ctx, append([]protocol.Field{{Name: selector.NamespaceField}}, candidates...))
	return resource, err
}

func (c *Collection) discover(ctx context.Context) (metav1.APIResource, error) {
	body, err := c.get(ctx, c.groupPath(), nil, protocol.MaxObject)
	if err != nil {
		return metav1.APIResource{}, err
	}
	var list metav1.APIResourceList
	if err := json.Unmarshal(body, &list); err != nil {
		return metav1.APIResource{}, fmt.Errorf("discovery of %s: %w", c.GVR.GroupVersion(), err)
	}
	for _, found := range list.APIResources {
		if found.Name == c.GVR.Resource {
			return found, nil
		}
	}
	return metav1.APIResource{}, apierrors.NewNotFound(c.GVR.GroupResource(), "")
}

// readCRD takes a CRD's printer columns, and returns its selectable fields.
// A cloud that may not read CRDs has neither, and nodes forward what needs them.
func (c *Collection) readCRD(ctx context.Context, resource *protocol.Resource) ([]protocol.Field, error) {
	body, err := c.crd(ctx)
	if withheld(err) {
		return nil, nil
	}
	var crd struct {
		Spec struct {
			Versions []struct {
				Name             string
				Columns          []protocol.Column `json:"additionalPrinterColumns"`
				SelectableFields []struct{ JSONPath string }
			}
		}
	}
	if err == nil {
		err = json.Unmarshal(body, &crd)
	}
	var fields []protocol.Field
	for _, version := range crd.Spec.Versions {
		if version.Name == c.GVR.Version {
			resource.Columns = version.Columns
			for _, selectable := range version.SelectableFields {
				fields = append(fields, field(strings.TrimPrefix(selectable.JSONPath, ".")))
			}
		}
	}
	return fields, err
}

// noObject is a field selector that the apiserver can answer cheaply.
const noObject = selector.NameField + "=metarelay-probe"

// acceptedFields keeps the fields that this cluster's release can select on.
func (c *Collection) acceptedFields(ctx context.Context, candidates []protocol.Field) ([]protocol.Field, error) {
	terms := noObject
	for _, f := range candidates {
		terms += "," + f.Name + "=x"
	}
	_, err := c.get(ctx, c.path(), url.Values{"fieldSelector": {terms}, "resourceVersion": {"0"}}, protocol.MaxDownstream)
	if !apierrors.IsBadRequest(err) {
		return candidates, err
	}
	if len(candidates) == 1 {
		return nil, nil
	}
	first, err := c.acceptedFields(ctx, candidates[:len(candidates)/2])
	if err != nil {
		return nil, err
	}
	second, err := c.acceptedFields(ctx, candidates[len(candidates)/2:])
	return slices.Concat(first, second), err
}
