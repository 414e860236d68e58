package protocol

// Channel opens a stream for one caller's small requests, one after the other. Both sides remember
// what has crossed on it, so that each request and each answer is told by how it differs from that.
//
// The cloud answers a request with a Turn. For an answer that is large, or its own, it
// sends a Response and Body frames instead, as to a Request. That ends the channel.
type Channel struct {
	// Token, AsNode and Kubelet are as in a Request, and hold for all requests.
	Token   string `cbor:"1,keyasint,omitempty"`
	AsNode  bool   `cbor:"2,keyasint,omitempty"`
	Kubelet bool   `cbor:"3,keyasint,omitempty"`
	// Seed is random. It gives the Audit-Id of each request that has none.
	Seed  [16]byte `cbor:"4,keyasint"`
	First Turn     `cbor:"5,keyasint"`
}

// Turn is a request on a channel, or its whole answer.
type Turn struct {
	Packing Packing `cbor:"1,keyasint,omitempty"`
	Data    []byte  `cbor:"2,keyasint"`
	// Last is the cloud's word that it takes no further request on the channel.
	Last bool `cbor:"3,keyasint,omitempty"`
}

// Packing says how a Turn's Data gives its message.
type Packing byte

const (
	// Deflated is DEFLATE, whose dictionary is the channel's earlier messages of this packing.
	Deflated Packing = iota
	// EditedOwn is edits of the sender's last message.
	EditedOwn
	// EditedPeers is edits of the sender's last head with the other side's last body.
	EditedPeers
)
