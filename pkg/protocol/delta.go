package protocol

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"slices"
)

const (
	// deltaBlock is the spacing and the length of the pieces of the base that are indexed.
	deltaBlock = 16
	// minResume is the shortest copy that pays for itself right after a substitution.
	minResume = 6
)

var errBadDelta = errors.New("malformed delta")

// Diff returns the delta that turns base into target: the target's length, then
// literals and copies from the base by turns.
func Diff(base, target []byte) []byte {
	index := indexBlocks(base)
	delta := binary.AppendUvarint(nil, uint64(len(target)))
	done, baseEnd := 0, 0 // how much of target is encoded, and where in base the last copy ended
	for at := 0; at < len(target); {
		// Most edits replace text by text as long, so first try to go on in step.
		from := baseEnd + at - done
		length := commonPrefix(base[min(from, len(base)):], target[at:])
		if length < minResume {
			if from, length = index.find(base, target[at:]); length < deltaBlock {
				at++
				continue
			}
		}
		for at > done && from > 0 && base[from-1] == target[at-1] {
			at, from, length = at-1, from-1, length+1
		}
		delta = appendLiteral(delta, target[done:at])
		delta = binary.AppendUvarint(delta, uint64(length)) //nolint:gosec // a length
		delta = binary.AppendVarint(delta, int64(from-baseEnd))
		at += length
		done, baseEnd = at, from+length
	}
	if done < len(target) {
		delta = appendLiteral(delta, target[done:])
	}
	return delta
}

// Apply rebuilds the target. A delta that is malformed, or whose result would be
// over MaxObject, is refused before the result is allocated.
func Apply(base, delta []byte) ([]byte, error) { return AppendApplied([]byte{}, base, delta) }

// AppendApplied is Apply, into memory that the caller has.
func AppendApplied(to, base, delta []byte) ([]byte, error) {
	size, n := binary.Uvarint(delta)
	if n <= 0 {
		return nil, errBadDelta
	}
	if size > MaxObject {
		return nil, fmt.Errorf("patched object of %d bytes is %w of %d", size, ErrTooLarge, MaxObject)
	}
	var total uint64
	if !walkDelta(base, delta[n:], func(piece []byte) { total += uint64(len(piece)) }) || total != size {
		return nil, errBadDelta
	}
	target := slices.Grow(to, int(size))
	walkDelta(base, delta[n:], func(piece []byte) { target = append(target, piece...) })
	return target, nil
}

// walkDelta yields the target's pieces, and reports whether all were in bounds.
func walkDelta(base, ops []byte, yield func([]byte)) bool {
	baseEnd := 0
	for len(ops) > 0 {
		literal, n := binary.Uvarint(ops)
		if n <= 0 || literal > uint64(len(ops[n:])) {
			return false
		}
		yield(ops[n:][:literal])
		if ops = ops[n:][literal:]; len(ops) == 0 {
			break
		}
		length, n := binary.Uvarint(ops)
		if n <= 0 {
			return false
		}
		jump, m := binary.Varint(ops[n:])
		if m <= 0 || jump < int64(-baseEnd) || jump > int64(len(base)-baseEnd) {
			return false
		}
		from := baseEnd + int(jump)
		if length > uint64(len(base[from:])) {
			return false
		}
		piece := base[from:][:length]
		yield(piece)
		ops, baseEnd = ops[n+m:], from+len(piece)
	}
	return true
}

func appendLiteral(delta, literal []byte) []byte {
	return append(binary.AppendUvarint(delta, uint64(len(literal))), literal...)
}

func commonPrefix(a, b []byte) int {
	n, end := 0, min(len(a), len(b))
	for n+8 <= end && binary.LittleEndian.Uint64(a[n:]) == binary.LittleEndian.Uint64(b[n:]) {
		n += 8
	}
	for n < end && a[n] == b[n] {
		n++
	}
	return n
}

// blockIndex maps a block's hash to the number of a block of the base. Its length is a power of two.
type blockIndex []int32

func indexBlocks(base []byte) blockIndex {
	blocks := len(base) / deltaBlock
	index := make(blockIndex, 2<<bits.Len(uint(blocks)))
	for i := range int32(blocks) { //nolint:gosec // objects are bounded
		index[index.slot(base[i*deltaBlock:])] = i
	}
	return index
}

func (x blockIndex) slot(block []byte) int {
	const odd = 0x9e3779b97f4a7c15
	h := (binary.LittleEndian.Uint64(block)*odd ^ bits.RotateLeft64(binary.LittleEndian.Uint64(block[8:]), 29)) * odd
	return int(h>>33) & (len(x) - 1)
}

func (x blockIndex) find(base, text []byte) (from, length int) {
	if len(text) < deltaBlock {
		return 0, 0
	}
	from = int(x[x.slot(text)]) * deltaBlock
	return from, commonPrefix(base[from:], text)
}
