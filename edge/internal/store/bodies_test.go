package store

import (
	"bytes"
	"slices"
	"testing"

	"github.com/metarelay/metarelay/edge/internal/seal"
)

func TestPreloadedBodiesNeedNoDisk(t *testing.T) {
	for _, key := range []seal.Key{{}, keyOf("secret")} {
		dir, all := t.TempDir(), podsOf("a", 30, 3000)
		s := open(t, dir, key, roomy)
		fill(t, s, "a", all)
		s.Close()

		s = open(t, dir, key, roomy)
		objects, absent := objectsOf(all.records()), ObjectOf(pod("a/absent", 5, 100))
		s.Bodies.Preload(slices.Insert(slices.Clone(objects), 7, absent))
		s.Close()
		for _, o := range objects {
			if json, err := s.Bodies.JSON(o); err != nil || !bytes.Equal(json, all[o.Key].JSON) {
				t.Fatalf("%s is %.80q: %v", o.Key, json, err)
			}
		}
		if json, err := s.Bodies.JSON(absent); err == nil {
			t.Errorf("a body that was never stored is %.80q", json)
		}
	}
}

func TestEncodingsThatFitTheCacheAreNotPushedOutByTheirJSON(t *testing.T) {
	const size = 2 * maxCompacted
	s := open(t, t.TempDir(), seal.Key{}, roomy)
	all := podsOf("a", int(s.Bodies.cache.budget.CacheLimit()*2/3/size), size)
	fill(t, s, "a", all)
	var encodings int
	encode := func(json []byte) ([]byte, error) {
		encodings++
		return slices.Clone(json), nil
	}
	for range 3 {
		encodings = 0
		for _, o := range objectsOf(all.records()) {
			_, err := s.Bodies.Encoded(nil, o, Protobuf, encode)
			must(t, err)
		}
	}
	if encodings > 0 {
		t.Errorf("the third list encodes %d of %d again", encodings, len(all))
	}
}
