package prefetch

import (
	"context"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const volumeClaims = "persistentvolumeclaims"

// references are the places where a pod names an object that its kubelet may read only once.
var references = []struct {
	group, resource string
	paths           []string
}{
	{"", "secrets", []string{
		"[spec.containers,spec.initContainers].#.#.env.#.valueFrom.secretKeyRef.name",
		"[spec.containers,spec.initContainers].#.#.envFrom.#.secretRef.name",
		"spec.imagePullSecrets.#.name",
		"spec.volumes.#.secret.secretName",
		"spec.volumes.#.projected.sources.#.secret.name",
		"spec.volumes.#.csi.nodePublishSecretRef.name",
	}},
	{"", "configmaps", []string{
		"[spec.containers,spec.initContainers].#.#.env.#.valueFrom.configMapKeyRef.name",
		"[spec.containers,spec.initContainers].#.#.envFrom.#.configMapRef.name",
		"spec.volumes.#.configMap.name",
		"spec.volumes.#.projected.sources.#.configMap.name",
	}},
	{"", volumeClaims, []string{"spec.volumes.#.persistentVolumeClaim.claimName"}},
	{"resource.k8s.io", "resourceclaims", []string{
		"spec.resourceClaims.#.resourceClaimName",
		"status.resourceClaimStatuses.#.resourceClaimName",
	}},
}

func scopeOf(group, resource, namespace, name string) protocol.Scope {
	return protocol.Scope{Group: group, Version: "v1", Resource: resource, Namespace: namespace, Fields: fields.OneTermEqualSelector(selector.NameField, name).String()}
}

// namedBy may have a scope twice.
func namedBy(pod []byte) (scopes []protocol.Scope) {
	namespace := gjson.GetBytes(pod, "metadata.namespace").String()
	for _, reference := range references {
		for _, path := range reference.paths {
			for _, name := range gjson.GetBytes(pod, path+`|@flatten:{"deep":true}`).Array() {
				// The API lets a pull secret have any name, or none.
				if len(validation.IsDNS1123Subdomain(name.Str)) == 0 {
					scopes = append(scopes, scopeOf(reference.group, reference.resource, namespace, name.Str))
				}
			}
		}
	}
	for _, volume := range gjson.GetBytes(pod, "spec.volumes.#(ephemeral)#.name").Array() {
		scopes = append(scopes, scopeOf("", volumeClaims, namespace, gjson.GetBytes(pod, "metadata.name").Str+"-"+volume.Str))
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
		if scope.Resource != volumeClaims {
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
