package prefetch

import (
	"context"
	"strings"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/internal/podrefs"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

func scopeOf(group, resource, namespace, name string) protocol.Scope {
	return protocol.Scope{Group: group, Version: "v1", Resource: resource, Namespace: namespace, Fields: fields.OneTermEqualSelector(selector.NameField, name).String()}
}

// namedBy leaves out the pod's account, which a kubelet reads only to pull an image.
func namedBy(pod []byte) (scopes []protocol.Scope) {
	namespace := gjson.GetBytes(pod, "metadata.namespace").String()
	for _, r := range podrefs.Of(pod) {
		// The API lets a pull secret have any name.
		if r.Resource != podrefs.Accounts && len(validation.IsDNS1123Subdomain(r.Name)) == 0 {
			scopes = append(scopes, scopeOf(r.Resource.Group, r.Resource.Resource, namespace, strings.Clone(r.Name)))
		}
	}
	return scopes
}

// fetchNamed has the node hold what its pods name. The kubelet reads some of that only when it or a container starts.
func (p *Prefetcher) fetchNamed(ctx context.Context) (complete bool) {
	scopes := []protocol.Scope{scopeOf("storage.k8s.io", "csinodes", "", p.Node)}
	err := p.read(ctx, protocol.Scope{Version: "v1", Resource: "pods", Fields: selector.NodeField + "=" + p.Node}, func(pod []byte) {
		if phase := gjson.GetBytes(pod, "status.phase").Str; phase != "Succeeded" && phase != "Failed" {
			scopes = append(scopes, namedBy(pod)...)
		}
	})
	if err != nil || !p.fetch(ctx, nodeclient.Kubelet, scopes) {
		return false
	}
	volumes, err := p.volumesOf(ctx, scopes)
	return err == nil && p.fetch(ctx, nodeclient.Kubelet, volumes)
}

// volumesOf returns the PersistentVolumes of the claims among some scopes.
func (p *Prefetcher) volumesOf(ctx context.Context, scopes []protocol.Scope) (volumes []protocol.Scope, err error) {
	for _, scope := range scopes {
		if scope.Resource != podrefs.VolumeClaims.Resource {
			continue
		}
		err := p.read(ctx, scope, func(claim []byte) {
			if name := gjson.GetBytes(claim, "spec.volumeName").Str; name != "" {
				volumes = append(volumes, scopeOf("", "persistentvolumes", "", name))
			}
		})
		if !settled(err) {
			return nil, err
		}
	}
	return volumes, nil
}
