// Package podrefs finds the objects that a pod names, and that its node may therefore read.
package podrefs

import (
	"strings"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// The resources that pods name.
var (
	Secrets        = schema.GroupResource{Resource: "secrets"}
	ConfigMaps     = schema.GroupResource{Resource: "configmaps"}
	VolumeClaims   = schema.GroupResource{Resource: "persistentvolumeclaims"}
	ResourceClaims = schema.GroupResource{Group: "resource.k8s.io", Resource: "resourceclaims"}
	Accounts       = schema.GroupResource{Resource: "serviceaccounts"}
)

// Reference is an object in the pod's namespace. The API does not check every name.
type Reference struct {
	Resource schema.GroupResource
	Name     string
}

// step is a member of a pod's JSON. It has a name of a resource, or further members. An array stands for each of its elements.
type step struct {
	resource schema.GroupResource
	members  map[string]*step
}

var places = func() *step {
	root := &step{}
	add := func(resource schema.GroupResource, paths ...string) {
		for _, path := range paths {
			root.at(strings.Split(path, ".")).resource = resource
		}
	}
	for _, containers := range []string{"spec.containers", "spec.initContainers", "spec.ephemeralContainers"} {
		add(Secrets, containers+".env.valueFrom.secretKeyRef.name", containers+".envFrom.secretRef.name")
		add(ConfigMaps, containers+".env.valueFrom.configMapKeyRef.name", containers+".envFrom.configMapRef.name")
	}
	add(Secrets, "spec.imagePullSecrets.name", "spec.volumes.secret.secretName", "spec.volumes.projected.sources.secret.name", "spec.volumes.csi.nodePublishSecretRef.name")
	add(ConfigMaps, "spec.volumes.configMap.name", "spec.volumes.projected.sources.configMap.name")
	add(VolumeClaims, "spec.volumes.persistentVolumeClaim.claimName")
	add(ResourceClaims, "spec.resourceClaims.resourceClaimName", "status.resourceClaimStatuses.resourceClaimName")
	add(Accounts, "spec.serviceAccountName")
	return root
}()

func (s *step) at(path []string) *step {
	for _, name := range path {
		if s.members == nil {
			s.members = map[string]*step{}
		}
		if s.members[name] == nil {
			s.members[name] = &step{}
		}
		s = s.members[name]
	}
	return s
}

func (s *step) walk(value gjson.Result, found func(Reference)) {
	if s.members == nil {
		found(Reference{s.resource, value.Str})
		return
	}
	isArray := value.IsArray()
	value.ForEach(func(name, inner gjson.Result) bool {
		if isArray {
			s.walk(inner, found)
		} else if next := s.members[name.Str]; next != nil {
			next.walk(inner, found)
		}
		return true
	})
}

// Of returns what a pod's JSON names, each once.
func Of(pod []byte) (references []Reference) {
	seen := map[Reference]bool{}
	found := func(r Reference) {
		if r.Name != "" && !seen[r] {
			seen[r] = true
			references = append(references, r)
		}
	}
	parsed := gjson.ParseBytes(pod)
	places.walk(parsed, found)
	if strings.Contains(parsed.Raw, `"ephemeral"`) {
		for _, volume := range parsed.Get("spec.volumes.#(ephemeral)#.name").Array() {
			found(Reference{VolumeClaims, parsed.Get("metadata.name").Str + "-" + volume.Str})
		}
	}
	return references
}
