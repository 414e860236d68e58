package dynamiccontroller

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

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// A new CRD is served a moment before discovery has it.
const (
	discoveryTries = 10
	discoveryPause = 100 * time.Millisecond
)

// describe asks the apiserver what the resource is, and whether the cloud can follow it.
func (a api) describe(ctx context.Context) (*protocol.Resource, error) {
	notReady := a.cluster.Ready(ctx)
	resource, err := a.inspect(ctx)
	err = a.refusal(err, notReady)
	if refusal, ok := errors.AsType[*protocol.Refusal](err); ok && refusal.Reason == protocol.NotFound {
		_, lookup := a.definition(ctx)
		refusal.Deleted = apierrors.IsNotFound(lookup)
	}
	return resource, err
}

func (a api) definition(ctx context.Context) ([]byte, error) {
	return a.cluster.Get(ctx, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/"+a.gvr.GroupResource().String(), nil, protocol.MaxObject)
}

// refusal tells a node what an error of the apiserver means. notReady is what
// Cluster.Ready said before the call.
func (a api) refusal(err, notReady error) error {
	switch {
	case err == nil:
		return nil
	case notReady != nil:
		return notReady
	case apierrors.IsNotFound(err):
		return protocol.NotFound.Because("the server could not find the requested resource")
	case apierrors.IsForbidden(err) && a.limits.Namespace(a.namespace) != nil:
		return protocol.CloudForbidden.Because(fmt.Sprintf(
			"metarelay-cloud is confined by its --namespaces, and needs permission to list and watch %s in the whole cluster: %v", a.gvr.GroupResource(), err))
	case apierrors.IsForbidden(err):
		return protocol.CloudForbidden.Because(fmt.Sprintf(
			"metarelay-cloud needs permission to list and watch %s: %v", a.gvr.GroupResource(), err))
	}
	return err
}

func (a api) inspect(ctx context.Context) (*protocol.Resource, error) {
	found, err := a.discover(ctx)
	for try := 1; apierrors.IsNotFound(err) && try < discoveryTries; try++ {
		if _, err := a.sample(ctx); apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
			break
		}
		time.Sleep(discoveryPause)
		found, err = a.discover(ctx)
	}
	if err != nil {
		return nil, err
	}
	if !slices.Contains(found.Verbs, "list") || !slices.Contains(found.Verbs, "watch") {
		return nil, protocol.Unsupported.Because(a.gvr.GroupResource().String() + " cannot be watched")
	}
	if err := a.limits.Namespace(a.namespace); err != nil && found.Namespaced {
		return nil, err
	}
	if err := a.refuseAggregated(ctx); err != nil {
		return nil, err
	}
	sample, err := a.sample(ctx)
	if err != nil {
		return nil, err
	}
	resource := &protocol.Resource{
		Kind: found.Kind, ListKind: gjson.GetBytes(sample, "kind").Str, Namespaced: found.Namespaced,
		// Only custom resources are written with their keys in alphabetical order.
		Custom: bytes.HasPrefix(sample, []byte(`{"apiVersion"`)),
	}
	candidates := builtInFields[a.gvr.GroupResource().String()]
	if resource.Custom {
		if candidates, err = a.readDefinition(ctx, resource); err != nil {
			return nil, err
		}
	}
	resource.Fields, err = a.acceptedFields(ctx, append([]protocol.Field{{Name: selector.NamespaceField}}, candidates...))
	return resource, err
}

func (a api) discover(ctx context.Context) (metav1.APIResource, error) {
	body, err := a.cluster.Get(ctx, a.groupPath(), nil, protocol.MaxObject)
	if err != nil {
		return metav1.APIResource{}, err
	}
	var list metav1.APIResourceList
	if err := json.Unmarshal(body, &list); err != nil {
		return metav1.APIResource{}, fmt.Errorf("discovery of %s: %w", a.gvr.GroupVersion(), err)
	}
	for _, found := range list.APIResources {
		if found.Name == a.gvr.Resource {
			return found, nil
		}
	}
	return metav1.APIResource{}, apierrors.NewNotFound(a.gvr.GroupResource(), "")
}

// sample is a consistent list of at most one object.
func (a api) sample(ctx context.Context) ([]byte, error) {
	return a.cluster.Get(ctx, a.path(), url.Values{"limit": {"1"}}, protocol.MaxDownstream)
}

// current returns the cluster's version now.
func (a api) current(ctx context.Context) (uint64, error) {
	sample, err := a.sample(ctx)
	if err != nil {
		return 0, err
	}
	version, err := record.ParseVersion(gjson.GetBytes(sample, "metadata.resourceVersion").Str)
	return version, unsupportedIf(err)
}

// unchanged checks, between two watches, that the second will continue the first.
func (a api) unchanged(ctx context.Context, before *protocol.Resource, version uint64) error {
	now, err := a.describe(ctx)
	if err != nil {
		return err
	}
	if now.Sum() != before.Sum() {
		return interrupted("the resource's definition changed")
	}
	current, err := a.current(ctx)
	if err == nil && current < version {
		return interrupted("the cluster was restored")
	}
	return err
}

// readDefinition takes a CRD's printer columns, and returns its selectable fields.
// A cloud that may not read CRDs has neither, and nodes forward what needs them.
func (a api) readDefinition(ctx context.Context, resource *protocol.Resource) ([]protocol.Field, error) {
	body, err := a.definition(ctx)
	if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) {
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
		if version.Name == a.gvr.Version {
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
func (a api) acceptedFields(ctx context.Context, candidates []protocol.Field) ([]protocol.Field, error) {
	terms := noObject
	for _, f := range candidates {
		terms += "," + f.Name + "=x"
	}
	_, err := a.cluster.Get(ctx, a.path(), url.Values{"fieldSelector": {terms}, "resourceVersion": {"0"}}, protocol.MaxDownstream)
	if !apierrors.IsBadRequest(err) {
		return candidates, err
	}
	if len(candidates) == 1 {
		return nil, nil
	}
	first, err := a.acceptedFields(ctx, candidates[:len(candidates)/2])
	if err != nil {
		return nil, err
	}
	second, err := a.acceptedFields(ctx, candidates[len(candidates)/2:])
	return slices.Concat(first, second), err
}
