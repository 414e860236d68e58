package record

import (
	"iter"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// The three steps by which the two sides find the difference between their
// records, which must be in key order.

// Outline is the cloud's first step: one hash per run of the snapshot.
func Outline(snapshot []*Record) protocol.Hashes {
	var hashes protocol.Hashes
	for _, run := range runs(snapshot) {
		hashes = append(hashes, Digest(run).Hash())
	}
	return hashes
}

// Want is the node's step: which runs it lacks, and what it has instead. held gives the key and the digest of each of its objects.
func Want(held iter.Seq2[string, protocol.Digest], outline protocol.Hashes) *protocol.Want {
	want := &protocol.Want{Runs: make([]byte, (len(outline)+7)/8)}
	theirs, ours := sets.New(outline...), sets.New[uint64]()
	var sum protocol.Digest
	var run protocol.Hashes
	endRun := func() {
		ours.Insert(sum.Hash())
		if !theirs.Has(sum.Hash()) {
			want.Have = append(want.Have, run...)
		}
		sum, run = protocol.Digest{}, run[:0]
	}
	for key, digest := range held {
		sum, run = sum.Plus(digest), append(run, digest.Hash())
		if protocol.EndsRun(key) {
			endRun()
		}
	}
	endRun()
	for i, hash := range outline {
		if !ours.Has(hash) {
			want.Runs[i/8] |= 1 << (i % 8)
		}
	}
	return want
}

// Missing is the cloud's last step: the records to send, and the hashes of those to drop.
func Missing(snapshot []*Record, want *protocol.Want) (send []*Record, drop protocol.Hashes) {
	have := sets.New(want.Have...)
	for i, run := range runs(snapshot) {
		if i/8 >= len(want.Runs) || want.Runs[i/8]&(1<<(i%8)) == 0 {
			continue
		}
		for _, r := range run {
			if have.Has(r.Digest.Hash()) {
				have.Delete(r.Digest.Hash())
			} else {
				send = append(send, r)
			}
		}
	}
	return send, have.UnsortedList()
}

func runs(records []*Record) iter.Seq2[int, []*Record] {
	return func(yield func(int, []*Record) bool) {
		number, start := 0, 0
		for i, r := range records {
			if protocol.EndsRun(r.Key) || i == len(records)-1 {
				if !yield(number, records[start:i+1]) {
					return
				}
				number, start = number+1, i+1
			}
		}
	}
}
