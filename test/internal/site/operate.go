package site

import (
	"fmt"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/simnode"
)

// Command runs a subcommand of the cloud's that must succeed, and returns what it prints.
func (s *Site) Command(cloud *relay.Cloud, args ...string) string {
	s.T.Helper()
	output, err := cloud.Command(s.T.Context(), args...)
	s.Must(err)
	return output
}

// ListedNode is a node's entry in `node list`.
func (s *Site) ListedNode(cloud *relay.Cloud, name string) gjson.Result {
	s.T.Helper()
	return gjson.Get(s.Command(cloud, "node", "list", "-o", "json"), fmt.Sprintf("#(name==%q)", name))
}

// AwaitLog waits until a program has logged a text.
func (s *Site) AwaitLog(program interface{ Output() string }, text string) {
	s.T.Helper()
	s.Until("the log to say "+text, func() bool { return strings.Contains(program.Output(), text) })
}

// Join gets the identity of a node that the test itself plays.
func (s *Site) Join(cloud *relay.Cloud, name string) *simnode.Identity {
	s.T.Helper()
	identity, err := simnode.Join(s.T.Context(), cloud.Address, s.Command(cloud, "token", "create"), s.NodeName(name))
	s.Must(err)
	return identity
}

// SimulatedNode joins and connects such a node.
func (s *Site) SimulatedNode(cloud *relay.Cloud, name string) *simnode.Node {
	s.T.Helper()
	node, err := s.Join(cloud, name).Dial(s.T.Context(), cloud.Address)
	s.Must(err)
	s.T.Cleanup(node.Close)
	return node
}
