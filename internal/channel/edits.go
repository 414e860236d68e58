package channel

import (
	"bytes"
	"encoding/binary"
)

// Edits are for a message that is nearly its base. They cost three bytes for a byte that has changed, and nothing else:
//
//	edits = { uvarint(keep)  byte(drop << 4 | add)  bytes }
//
// What follows the last edit is kept.
const (
	// maxEdit is the most that one edit drops, or adds.
	maxEdit = 15
	// Beyond maxEdits bytes, DEFLATE does about as well.
	maxEdits = 128
	// inStep is how many bytes must agree for an edit to be over.
	inStep = 4
)

// editsOf returns those that turn base into target, if there are few.
func editsOf(base, target []byte) (edits []byte, few bool) {
	for len(edits) <= maxEdits {
		keep := 0
		for keep < min(len(base), len(target)) && base[keep] == target[keep] {
			keep++
		}
		base, target = base[keep:], target[keep:]
		if len(base)+len(target) == 0 {
			return edits, true
		}
		drop, add, found := nextEdit(base, target)
		if !found {
			break
		}
		edits = binary.AppendUvarint(edits, uint64(keep))
		edits = append(edits, byte(drop<<4|add)) //nolint:gosec // each has four bits
		edits = append(edits, target[:add]...)
		base, target = base[drop:], target[add:]
	}
	return nil, false
}

// nextEdit returns the smallest after which two texts agree again.
func nextEdit(base, target []byte) (drop, add int, found bool) {
	agree := func(drop, add int) bool {
		if drop > len(base) || add > len(target) {
			return false
		}
		return bytes.Equal(base[drop:min(drop+inStep, len(base))], target[add:min(add+inStep, len(target))])
	}
	for longer := 1; longer <= maxEdit; longer++ {
		for shorter := longer; shorter >= 0; shorter-- {
			if agree(longer, shorter) {
				return longer, shorter, true
			}
			if agree(shorter, longer) {
				return shorter, longer, true
			}
		}
	}
	return 0, 0, false
}

func applyEdits(base, edits []byte) (target []byte, err error) {
	target = make([]byte, 0, len(base)+len(edits))
	for len(edits) > 0 {
		keep, n := binary.Uvarint(edits)
		if n <= 0 || n == len(edits) || keep > uint64(len(base)) {
			return nil, errMalformed
		}
		target = append(target, base[:keep]...)
		base = base[keep:]
		drop, add := int(edits[n]>>4), int(edits[n]&maxEdit)
		edits = edits[n+1:]
		if drop > len(base) || add > len(edits) {
			return nil, errMalformed
		}
		target = append(target, edits[:add]...)
		base, edits = base[drop:], edits[add:]
	}
	return append(target, base...), nil
}
