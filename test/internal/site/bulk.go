package site

import (
	"fmt"
	"hash/crc64"
	"math/rand/v2"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/workload"
)

// bulkMark is a label's value, so it is once in each object, in every encoding.
const bulkMark = "one-of-the-bulk"

// Bulk is a group of Secrets or ConfigMaps that are mostly noise, so that they show in a link's bytes and in a file.
type Bulk struct {
	// Collection has the objects, and URI lists them alone.
	Collection, URI string
	Group           string
	// Size is that of each object's value.
	Count, Size int
}

// Bulk creates such a group in the test's namespace. The size must be a multiple of four, to be a Secret's.
func (s *Site) Bulk(resource, group string, count, size int) Bulk {
	s.T.Helper()
	b := Bulk{Collection: s.Path(resource), URI: s.Path(resource + "?labelSelector=group%3D" + group), Group: group, Count: count, Size: size}
	s.CreateMany(b.Collection, count, b.Object)
	return b
}

// Name is that of one object.
func (b Bulk) Name(i int) string { return fmt.Sprintf("%s-%04d", b.Group, i) }

// Path is that of one object.
func (b Bulk) Path(i int) string { return b.Collection + "/" + b.Name(i) }

// Value is what one object was created with.
func (b Bulk) Value(i int) string { return Noise(b.Name(i), b.Size) }

// Values are what all objects were created with.
func (b Bulk) Values() []string {
	values := make([]string, b.Count)
	for i := range values {
		values[i] = b.Value(i)
	}
	return values
}

// Object is the JSON that creates one object. The number may be beyond Count.
func (b Bulk) Object(i int) string {
	return fmt.Sprintf(`{"metadata":{"name":%q,"labels":{"group":%q,"mark":%q}},"data":{"value":"%s"}}`, b.Name(i), b.Group, bulkMark, b.Value(i))
}

// Bytes is the size of all values.
func (b Bulk) Bytes() int64 { return int64(b.Count) * int64(b.Size) }

// Noise returns text that hardly compresses, and is the same for the same seed.
func Noise(seed string, size int) string {
	number := crc64.Checksum([]byte(seed), crc64.MakeTable(crc64.ECMA))
	return workload.Noise(rand.New(rand.NewPCG(number, 1)), size)
}

// ScanBulk reads a list of a group without keeping it. It fails unless every object is there, in at least so many bytes.
func (s *Site) ScanBulk(c api.Client, uri string, b Bulk, leastBytes int64) error {
	tally, err := c.Scan(s.T.Context(), uri, bulkMark)
	if err != nil {
		return fmt.Errorf("%s: %w", uri, err)
	}
	return Expect(tally.Marks == b.Count && tally.Bytes >= leastBytes, "%s has %d objects in %d bytes, want %d in at least %d", uri, tally.Marks, tally.Bytes, b.Count, leastBytes)
}
