package discovery

import (
	"encoding/json"
	"maps"
	"slices"
	"strconv"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// documents is one state of the copy. It is immutable.
type documents struct {
	byHash map[uint64]protocol.Document
	byPath map[pathKey][]byte
	sum    uint64
}

type pathKey struct{ path, contentType string }

func index(byHash map[uint64]protocol.Document) *documents {
	all := &documents{byHash: byHash, byPath: map[pathKey][]byte{}}
	for hash, d := range byHash {
		all.byPath[pathKey{d.Path, d.ContentType}] = d.Body
		all.sum += hash
	}
	return all
}

type stored struct {
	Path        string `json:"path"`
	ContentType string `json:"contentType"`
	Body        string `json:"body"`
}

func (d stored) document() protocol.Document {
	return protocol.Document{Path: d.Path, ContentType: d.ContentType, Body: []byte(d.Body)}
}

func keyOf(hash uint64) string { return strconv.FormatUint(hash, 16) }

func load(s *store.Store) *documents {
	byHash := map[uint64]protocol.Document{}
	for key, text := range s.Entries(store.Documents) {
		var d stored
		if json.Unmarshal(text, &d) == nil && key == keyOf(d.document().Hash()) {
			byHash[d.document().Hash()] = d.document()
		} else {
			s.Save(store.Documents, map[string][]byte{key: nil})
		}
	}
	return index(byHash)
}

// save stores what the cloud has sent, and returns the state after it.
func (all *documents) save(s *store.Store, answer *protocol.Documents) *documents {
	byHash, changes := maps.Clone(all.byHash), map[string][]byte{}
	for _, hash := range answer.Drop {
		delete(byHash, hash)
		changes[keyOf(hash)] = nil
	}
	for _, d := range answer.Put {
		byHash[d.Hash()] = d
		changes[keyOf(d.Hash())], _ = json.Marshal(stored{d.Path, d.ContentType, string(d.Body)}) //nolint:errchkjson // plain fields only
	}
	s.Save(store.Documents, changes)
	return index(byHash)
}

func (all *documents) plain(path string) []byte {
	return all.byPath[pathKey{path, runtime.ContentTypeJSON}]
}

func pathOf(gv schema.GroupVersion) string {
	if gv.Group == "" {
		return "/api/" + gv.Version
	}
	return "/apis/" + gv.String()
}

// find returns the element of a JSON array that has a text at a path.
func find(array gjson.Result, path, text string) gjson.Result {
	elements := array.Array()
	if i := slices.IndexFunc(elements, func(element gjson.Result) bool { return element.Get(path).Str == text }); i >= 0 {
		return elements[i]
	}
	return gjson.Result{}
}

// versionsOf returns those that plain discovery lists for a group.
func (all *documents) versionsOf(group string) (versions []string) {
	if group == "" {
		return []string{"v1"}
	}
	for _, version := range find(gjson.GetBytes(all.plain("/apis"), "groups"), "name", group).Get("versions.#.version").Array() {
		versions = append(versions, version.Str)
	}
	return versions
}

// entryOf returns a resource's entry in the document of its group version.
func (all *documents) entryOf(gvr schema.GroupVersionResource) gjson.Result {
	return find(gjson.GetBytes(all.plain(pathOf(gvr.GroupVersion())), "resources"), "name", gvr.Resource)
}

// serving returns the versions in which plain discovery has a resource.
func (all *documents) serving(resource schema.GroupResource) []string {
	return slices.DeleteFunc(all.versionsOf(resource.Group), func(version string) bool { return !all.entryOf(resource.WithVersion(version)).Exists() })
}

// servingAggregated is serving by the aggregated document, if the cluster has one.
func (all *documents) servingAggregated(resource schema.GroupResource) (versions []string) {
	root := all.byPath[pathKey{"/apis", protocol.AggregatedDiscovery}]
	if root == nil {
		return all.serving(resource)
	}
	for _, version := range find(gjson.GetBytes(root, "items"), "metadata.name", resource.Group).Get("versions").Array() {
		if find(version.Get("resources"), "resource", resource.Resource).Exists() {
			versions = append(versions, version.Get("version").Str)
		}
	}
	return versions
}
