package record

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const pod = `{"kind":"Pod","data":{"metadata":{"name":"decoy"}},"metadata":{"annotations":{"resourceVersion":"1"},"name":"w\u00e9b","namespace":"shop",` +
	`"uid":"u","resourceVersion":"99","labels":{"a.b/c":"d"}},"spec":{"nodeName":"n","big":9007199254740993}}`

func TestParseReadsOnlyTheObjectsOwnMetadata(t *testing.T) {
	r, err := Parse([]byte(pod))
	if err != nil || r.Key != "shop/wéb" || r.UID != "u" || r.Version != 99 || r.Node != "n" || r.Labels["a.b/c"] != "d" {
		t.Fatalf("got %+v, %v", r, err)
	}
	if got, want := string(At(r.JSON, 100)), strings.Replace(pod, `"99"`, `"100"`, 1); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if _, err := Parse([]byte(`{"metadata":{"name":"a","resourceVersion":"abc"}}`)); !errors.Is(err, ErrVersion) {
		t.Errorf("an opaque version gives %v", err)
	}
}

func TestComparisonSendsExactlyWhatDiffers(t *testing.T) {
	records := func(versions map[int]int) (all []*Record) {
		for name, version := range versions {
			r, _ := Parse(fmt.Appendf(nil, `{"metadata":{"name":"o%d","resourceVersion":"%d"}}`, name, version))
			all = append(all, r)
		}
		Sort(all)
		return all
	}
	rapid.Check(t, func(t *rapid.T) {
		node := map[int]int{}
		for name := range rapid.IntRange(0, 200).Draw(t, "objects") {
			node[name] = 1
		}
		cloud, differing, outdated := maps.Clone(node), 0, 0
		for name, deleted := range rapid.MapOf(rapid.IntRange(0, 250), rapid.Bool()).Draw(t, "changes") {
			if delete(cloud, name); !deleted {
				cloud[name] = 2
				differing++
			}
			outdated += node[name]
		}
		held, snapshot := records(node), records(cloud)
		digests := func(yield func(string, protocol.Digest) bool) {
			_ = slices.ContainsFunc(held, func(r *Record) bool { return !yield(r.Key, r.Digest) })
		}
		send, drop := Missing(snapshot, Want(digests, Outline(snapshot)))
		kept := slices.DeleteFunc(held, func(r *Record) bool { return slices.Contains(drop, r.Digest.Hash()) })
		if len(send) != differing || len(drop) != outdated || Digest(append(kept, send...)) != Digest(snapshot) {
			t.Fatalf("sent %d for %d, dropped %d for %d", len(send), differing, len(drop), outdated)
		}
	})
}

func BenchmarkParse(b *testing.B) {
	json := []byte(pod)
	b.ReportAllocs()
	for b.Loop() {
		if _, err := Parse(json); err != nil {
			b.Fatal(err)
		}
	}
}
