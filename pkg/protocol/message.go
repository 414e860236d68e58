package protocol

import (
	"fmt"

	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	// MaxMessage bounds the Content of a Message.
	MaxMessage = 1 << 20
	// MessageWindow is how many Messages for one module may be without a Receipt.
	MessageWindow = 8
)

// Message is for a controller in the cloud or a module on the node. It travels on NoticeStream.
type Message struct {
	Module  string `cbor:"1,keyasint"`
	Content []byte `cbor:"2,keyasint,omitempty"`
	ID      uint64 `cbor:"3,keyasint"`
}

// Receipt answers the Message with its ID.
type Receipt struct {
	ID uint64 `cbor:"1,keyasint"`
	// Problem says why the message was not taken.
	Problem string `cbor:"2,keyasint,omitempty"`
}

// CheckModuleName says whether a controller or a module can have a name.
func CheckModuleName(name string) error {
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return fmt.Errorf("%.100q is no name for a controller or a module: use lower-case letters, digits, '-' and '.'", name)
	}
	return nil
}

// RivalModule is the node's module that hears of another machine with its identity. The content is that machine's address.
const RivalModule = "metarelay.name-in-use"

// StatusModule is the controller that a node sends its NodeStatus to, as JSON.
const StatusModule = "node-status"

// NodeStatus is what a node says of itself on each connection, and when it changes.
type NodeStatus struct {
	Version string `json:"version"`
	Views   int    `json:"views"`
}
