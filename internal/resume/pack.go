// Package resume puts many opening frames into one protocol.Resume, and takes them out again.
package resume

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"slices"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// signatureSize is how much of a grant's start is the cloud's signature of the rest.
const signatureSize = 16

// Opening is the first frame of a stream: a Subscribe or a Hold.
type Opening struct {
	Stream uint64
	Frame  protocol.Frame
	// Size is about that of the frame on its own.
	Size int
}

// signatures has, for each pattern's index, those of its grants.
type signatures map[uint32][]byte

func (all signatures) sum(pattern uint32) []byte {
	sum := sha256.Sum256(all[pattern])
	return sum[:signatureSize]
}

type entry struct {
	subscribe             *protocol.Subscribe
	hold                  *protocol.Hold
	subscribed, holdingOn uint64
}

// pair gives each Hold to a Subscribe with its grant, where there is one.
func pair(openings []Opening) []*entry {
	var entries []*entry
	unpaired := map[string]*entry{}
	for _, o := range openings {
		if subscribe, is := o.Frame.(*protocol.Subscribe); is {
			e := &entry{subscribe: subscribe, subscribed: o.Stream}
			entries = append(entries, e)
			unpaired[string(subscribe.Grant)] = e
		}
	}
	for _, o := range openings {
		hold, is := o.Frame.(*protocol.Hold)
		if !is {
			continue
		}
		e := unpaired[string(hold.Grant)]
		delete(unpaired, string(hold.Grant))
		if e == nil {
			e = &entry{}
			entries = append(entries, e)
		}
		e.hold, e.holdingOn = hold, o.Stream
	}
	return entries
}

// Pack leaves out what the cloud can make again, and the second half of each digest.
func Pack(openings []Opening) *protocol.Resume {
	p := packer{Resume: &protocol.Resume{}, patterns: map[string]uint32{}, signatures: signatures{}}
	for _, e := range pair(slices.SortedFunc(slices.Values(openings), func(a, b Opening) int { return cmp.Compare(a.Stream, b.Stream) })) {
		p.add(e)
	}
	for index := range p.signatures {
		p.Patterns[index].Signatures = p.signatures.sum(index)
	}
	return p.Resume
}

// counters are the last values of the columns that have differences.
type counters struct{ hold, subscribe, version, floor uint64 }

// step returns the way from a counter to a value, and goes it. Any two numbers have one, as they wrap.
func step(counter *uint64, to uint64) int64 {
	by := to - *counter
	*counter = to
	return int64(by) //nolint:gosec // it wraps back
}

type packer struct {
	*protocol.Resume
	last       counters
	patterns   map[string]uint32
	signatures signatures
}

func (p *packer) add(e *entry) {
	var pattern protocol.Pattern
	if e.hold != nil {
		hold := *e.hold
		pattern.Hold, pattern.Grant, hold.Grant = &hold, hold.Grant, nil
		p.Holds = append(p.Holds, step(&p.last.hold, e.holdingOn))
	}
	if s := e.subscribe; s != nil {
		p.Subscribes = append(p.Subscribes, step(&p.last.subscribe, e.subscribed))
		p.Versions = append(p.Versions, step(&p.last.version, s.Version))
		p.Floors = append(p.Floors, step(&p.last.floor, s.Floor-s.Version))
		p.Fields = append(p.Fields, s.Scope.Fields)
		p.Hashes = append(p.Hashes, s.Digest.Hash())
		pattern.Subscribe = blank(*s)
		pattern.Grant, pattern.GrantTail = cutGrant(s.Grant, s.Scope.Fields)
	}
	index := p.indexOf(pattern)
	p.Entries = append(p.Entries, index)
	if len(pattern.GrantTail) > 0 {
		p.signatures[index] = append(p.signatures[index], e.subscribe.Grant[:signatureSize]...)
	}
}

func blank(s protocol.Subscribe) *protocol.Subscribe {
	s.Grant, s.Scope.Fields = nil, ""
	s.Version, s.Floor, s.Digest = 0, 0, protocol.Digest{}
	return &s
}

// cutGrant leaves of a grant for one name what it has in common with those for other names.
func cutGrant(grant []byte, fields string) (start, tail []byte) {
	if fields == "" || len(grant) < signatureSize {
		return grant, nil
	}
	start, tail, found := bytes.Cut(grant[signatureSize:], []byte(fields))
	if !found || len(tail) == 0 {
		return grant, nil
	}
	return start, tail
}

func (p *packer) indexOf(pattern protocol.Pattern) uint32 {
	key := string(protocol.Encode(&protocol.Resume{Patterns: []protocol.Pattern{pattern}}))
	index, known := p.patterns[key]
	if !known {
		index = uint32(len(p.Patterns)) //nolint:gosec // streams are bounded
		p.patterns[key] = index
		p.Patterns = append(p.Patterns, pattern)
	}
	return index
}
