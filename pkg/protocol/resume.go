package protocol

// Resume opens many streams, each as a Subscribe or a Hold would. What those have in common is
// said once, in a pattern. The rest is in columns, as that compresses well. An entry of the columns
// stands for a Subscribe, a Hold, or both with one grant.
type Resume struct {
	Patterns []Pattern `cbor:"1,keyasint,omitempty"`
	// Entries has the index of each entry's pattern.
	Entries []uint32 `cbor:"2,keyasint,omitempty"`

	// Holds has the stream of each entry that has a Hold.
	Holds []int64 `cbor:"3,keyasint,omitempty"`
	// These have a value for each entry that has a Subscribe. Each number in them, and in Holds, is the difference from the one before.
	Subscribes []int64  `cbor:"4,keyasint,omitempty"`
	Versions   []int64  `cbor:"5,keyasint,omitempty"`
	Fields     []string `cbor:"6,keyasint,omitempty"`
	Hashes     Hashes   `cbor:"7,keyasint,omitempty"`
	// Floors is like Versions, for how far each Floor is from its Version.
	Floors []int64 `cbor:"8,keyasint,omitempty"`
	// Cancels closes streams that an earlier Resume has opened. On their own, a Cancel could overtake that.
	Cancels []uint64 `cbor:"9,keyasint,omitempty"`
}

// Pattern is the frames of an entry, without their grant and without what the columns have.
type Pattern struct {
	Subscribe *Subscribe `cbor:"1,keyasint,omitempty"`
	Hold      *Hold      `cbor:"2,keyasint,omitempty"`
	// With a GrantTail, an entry's grant is a signature, Grant, the entry's Fields and GrantTail. Otherwise it is Grant alone.
	Grant     []byte `cbor:"3,keyasint,omitempty"`
	GrantTail []byte `cbor:"4,keyasint,omitempty"`
	// Signatures stands for the signatures of those grants, which the cloud can make again: it is the start of the SHA-256 of all, in the entries' order.
	Signatures []byte `cbor:"5,keyasint,omitempty"`
}
