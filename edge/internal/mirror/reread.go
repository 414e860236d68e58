package mirror

import (
	"bytes"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/internal/record"
)

// splitRereads sets apart the objects that nobody has written, but that read differently, as after a CRD's new default or the cluster's upgrade.
func (r *runner) splitRereads(present *snapshot.Snapshot, all []snapshot.Change) (changes, rereads []snapshot.Change) {
	for _, c := range all {
		if c.New != nil && c.New.Version <= present.Version && r.isReread(c) {
			rereads = append(rereads, c)
		} else {
			changes = append(changes, c)
		}
	}
	return changes, rereads
}

// isReread tells that from a restored cluster's other write under the same version, which leaves its mark on the metadata.
func (r *runner) isReread(c snapshot.Change) bool {
	stored := r.replica.Disk.Record()
	if c.Old == nil {
		// A default can bring an object into a field selector.
		return r.resource.Custom && stored.Scope.Fields != r.replica.Scope.Unfiltered().Scope().Fields
	}
	if stored.Metadata || c.Old.Version != c.New.Version {
		return false
	}
	before, err := r.replica.Bodies.JSON(c.Old)
	if err != nil {
		return false
	}
	after, err := r.replica.Bodies.JSON(c.New)
	return err == nil && bytes.Equal(record.MetadataOf(before), record.MetadataOf(after))
}
