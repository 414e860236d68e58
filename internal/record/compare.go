package record

import (
	"cmp"
	"iter"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// Member is an object of a view, as far as a comparison needs it.
type Member interface {
	Fingerprint() (key string, digest protocol.Digest)
}

func keyOf[M Member](m M) string {
	key, _ := m.Fingerprint()
	return key
}

func digestOf[M Member](m M) protocol.Digest {
	_, digest := m.Fingerprint()
	return digest
}

// Sort puts members in key order.
func Sort[M Member](members []M) {
	slices.SortFunc(members, func(a, b M) int { return cmp.Compare(keyOf(a), keyOf(b)) })
}

// Digest returns the digest of a set.
func Digest[M Member](members []M) protocol.Digest {
	var sum protocol.Digest
	for _, m := range members {
		sum = sum.Plus(digestOf(m))
	}
	return sum
}

// The three steps by which the two sides find the difference between their
// records, which must be in key order.

// Outline is the cloud's first step: one hash per run of the snapshot.
func Outline[M Member](snapshot []M) protocol.Hashes {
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
func Missing[M Member](snapshot []M, want *protocol.Want) (send []M, drop protocol.Hashes) {
	have := sets.New(want.Have...)
	for i, run := range runs(snapshot) {
		if i/8 >= len(want.Runs) || want.Runs[i/8]&(1<<(i%8)) == 0 {
			continue
		}
		for _, r := range run {
			if hash := digestOf(r).Hash(); have.Has(hash) {
				have.Delete(hash)
			} else {
				send = append(send, r)
			}
		}
	}
	return send, have.UnsortedList()
}

func runs[M Member](records []M) iter.Seq2[int, []M] {
	return func(yield func(int, []M) bool) {
		number, start := 0, 0
		for i, r := range records {
			if protocol.EndsRun(keyOf(r)) || i == len(records)-1 {
				if !yield(number, records[start:i+1]) {
					return
				}
				number, start = number+1, i+1
			}
		}
	}
}
