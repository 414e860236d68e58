// Package channel packs the requests and answers of a protocol.Channel, for both sides.
//
// What is packed together can be guessed at by whoever chooses a part of it and sees the size. So a
// channel has one caller, whose token is in no message, and the node keeps their topics apart.
package channel

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"

	"github.com/fxamacker/cbor/v2"
	"github.com/google/uuid"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// MaxBody bounds the body of a request or an answer. It is above the usual size of a Node, a pod or a Lease.
const MaxBody = 64 << 10

const auditID, contentLength = "Audit-Id", "Content-Length"

// The options are valid. Headers come from callers, who may send any bytes.
var (
	encoding, _ = cbor.CoreDetEncOptions().EncMode()
	decoding, _ = cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid, IndefLength: cbor.IndefLengthForbidden}.DecMode()
)

// answerHead leaves out two headers that differ each time, if the node can tell their values.
type answerHead struct {
	Response   protocol.Response `cbor:"1,keyasint"`
	HasAuditID bool              `cbor:"2,keyasint,omitempty"`
	HasLength  bool              `cbor:"3,keyasint,omitempty"`
}

// end is what both ends know.
type end struct {
	history
	seed  uuid.UUID
	turns uint64
}

// Size is the memory that the channel keeps between two requests.
func (e *end) Size() int { return e.size() }

// auditID is that of the present request, if its caller has given none.
func (e *end) auditID() string {
	const randomVersion = 4
	return uuid.NewHash(sha256.New(), e.seed, binary.BigEndian.AppendUint64(nil, e.turns), randomVersion).String()
}

// Node is the end that asks. It is not safe for concurrent use.
type Node struct{ end }

func messageOf(request *protocol.Request) message {
	head, _ := encoding.Marshal(protocol.Request{Method: request.Method, URI: request.URI, Header: request.Header, Narrow: request.Narrow}) // plain fields only
	return message{head, request.Body}
}

// Fits says whether a request is small enough for a channel.
func Fits(request *protocol.Request) bool { return messageOf(request).fits() }

// Ask returns the frame for a request that Fits. The first is a Channel.
func (n *Node) Ask(request *protocol.Request) protocol.Frame {
	n.turns++
	turn := n.pack(messageOf(request))
	if n.turns > 1 {
		return turn
	}
	rand.Read(n.seed[:])
	return &protocol.Channel{Token: request.Token, AsNode: request.AsNode, Kubelet: request.Kubelet, Seed: n.seed, First: *turn}
}

// Answered unpacks the answer to the last request. The caller must not change the body.
func (n *Node) Answered(turn *protocol.Turn) (response *protocol.Response, body []byte, err error) {
	m, err := n.unpack(turn)
	if err != nil {
		return nil, nil, err
	}
	head := answerHead{Response: protocol.Response{Header: http.Header{}}}
	if err := decoding.Unmarshal(m.head, &head); err != nil || head.Response.Header == nil {
		return nil, nil, errMalformed
	}
	if head.HasAuditID {
		head.Response.Header[auditID] = []string{n.auditID()}
	}
	if head.HasLength {
		head.Response.Header[contentLength] = []string{strconv.Itoa(len(m.body))}
	}
	return &head.Response, m.body, nil
}

// Cloud is the end that answers. It is not safe for concurrent use.
type Cloud struct {
	end
	// caller has the credential alone.
	caller protocol.Request
}

// Accept returns the cloud's end of a channel that a node has opened.
func Accept(opening *protocol.Channel) *Cloud {
	return &Cloud{end{seed: opening.Seed}, protocol.Request{Token: opening.Token, AsNode: opening.AsNode, Kubelet: opening.Kubelet}}
}

// Asked unpacks a request. The caller must not change its body.
func (c *Cloud) Asked(turn *protocol.Turn) (*protocol.Request, error) {
	m, err := c.unpack(turn)
	if err != nil {
		return nil, err
	}
	var head protocol.Request
	if err := decoding.Unmarshal(m.head, &head); err != nil {
		return nil, fmt.Errorf("%w: %w", errMalformed, err)
	}
	c.turns++
	request := c.caller
	request.Method, request.URI, request.Narrow, request.Body = head.Method, head.URI, head.Narrow, m.body
	request.Header = http.Header{auditID: {c.auditID()}}
	maps.Copy(request.Header, head.Header)
	return &request, nil
}

// Answer packs the answer to the last request, or returns nil if that is too large.
func (c *Cloud) Answer(response *protocol.Response, body []byte) *protocol.Turn {
	head := answerHead{
		Response:   *response,
		HasAuditID: slices.Equal(response.Header[auditID], []string{c.auditID()}),
		HasLength:  slices.Equal(response.Header[contentLength], []string{strconv.Itoa(len(body))}),
	}
	head.Response.Header = maps.Clone(response.Header)
	if head.HasAuditID {
		delete(head.Response.Header, auditID)
	}
	if head.HasLength {
		delete(head.Response.Header, contentLength)
	}
	encoded, _ := encoding.Marshal(head) // plain fields only
	m := message{encoded, body}
	if !m.fits() {
		return nil
	}
	return c.pack(m)
}
