package store

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const roomy = 1 << 30

var pods = &protocol.Resource{Kind: "Pod", ListKind: "PodList", Namespaced: true}

func must(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func tryOpen(dir string, key seal.Key, budget int64) (*Store, error) {
	return Open(Options{Path: filepath.Join(dir, "db"), Key: key, Budget: budget, Memory: memory.NewBudget(16 << 20), Registry: prometheus.NewRegistry(), Committed: func() {}})
}

func open(t testing.TB, dir string, key seal.Key, budget int64) *Store {
	t.Helper()
	s, err := tryOpen(dir, key, budget)
	must(t, err)
	t.Cleanup(s.Close)
	return s
}

func keyOf(secret string) seal.Key {
	key, _ := seal.NewKey([]byte(secret))
	return key
}

func scopeOf(namespace string) protocol.Scope {
	return protocol.Scope{Version: "v1", Resource: "pods", Namespace: namespace}
}

// pod has so many bytes of data, which repeat its secret.
func pod(key string, version uint64, size int) *record.Record {
	namespace, name := splitKey(key)
	r, _ := record.Parse(fmt.Appendf(nil, `{"metadata":{"name":%q,"namespace":%q,"uid":"u","resourceVersion":"%d","labels":{"app":"web"}},"data":%q}`,
		name, namespace, version, strings.Repeat(secretOf(key), size/len(secretOf(key))+1)[:size]))
	return r
}

func secretOf(key string) string { return "secret(" + key + ")" }

// content is the model of a view.
type content map[string]*record.Record

func podsOf(namespace string, count, size int) content {
	c := content{}
	for i := range count {
		key := fmt.Sprintf("%s/pod-%d", namespace, i)
		c[key] = pod(key, 5, size)
	}
	return c
}

func (c content) records() []*record.Record {
	records := slices.Collect(maps.Values(c))
	record.Sort(records)
	return records
}

func objectsOf(records []*record.Record) (objects []*Object) {
	for _, r := range records {
		objects = append(objects, ObjectOf(r))
	}
	return objects
}

func (c content) describe(scope protocol.Scope, version uint64) Content {
	return Content{Scope: scope, Resource: pods, Version: version, Digest: record.Digest(c.records()), Objects: len(c), Bytes: sizeOf(c.records())}
}

// change returns the commit that leads a view from one content to another.
func change(v *View, from, to content) *Commit {
	c := &Commit{Content: to.describe(v.Record().Scope, v.Record().Version+10), Whole: from == nil}
	for _, r := range to.records() {
		if old := from[r.Key]; old == nil || old.Digest != r.Digest {
			c.Bodies, c.Put = append(c.Bodies, r), append(c.Put, ObjectOf(r))
		}
	}
	for _, r := range from.records() {
		if to[r.Key] == nil {
			c.Delete = append(c.Delete, r.Key)
		}
	}
	return c
}

func fill(t testing.TB, s *Store, namespace string, c content) *View {
	t.Helper()
	v := s.Views.New(scopeOf(namespace), false)
	must(t, v.Commit(change(v, nil, c)))
	return v
}

// compare reads a view from the disk, past the cache.
func compare(s *Store, v *View, want content) error {
	count := 0
	err := v.Members(func(o *Object) error {
		count++
		json, err := s.disk.deltas.resolve(o.Digest, s.Bodies.readDisk)
		if r := want[o.Key]; err == nil && (r == nil || *o != *ObjectOf(r) || !bytes.Equal(json, r.JSON)) {
			return fmt.Errorf("the view has %+v with %.100q", o, json)
		}
		return err
	})
	if err == nil && count != len(want) {
		return fmt.Errorf("the view has %d objects, want %d", count, len(want))
	}
	return err
}

// files is a directory's content.
type files map[string]string

func filesOf(t *testing.T, dir string) files {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	found := files{}
	for _, entry := range entries {
		text, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		must(t, err)
		found[entry.Name()] = string(text)
	}
	return found
}

// restore returns a new directory. With the files of an open database, it is what kill -9 would leave.
func (f files) restore(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range f {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return dir
}

func (f files) have(text string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(f)), func(file string) bool { return strings.Contains(file, text) })
}
