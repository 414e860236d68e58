package diagnose

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/metarelay/metarelay/edge/internal/hub"
	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/internal/endpoint"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// callTimeout is for one call, on a slow link.
const callTimeout = 15 * time.Second

var dialer = hub.Dialer((&net.Dialer{}).DialContext)

// tryCloud tries each address, and at one that answers the clock and the identity.
func (n *node) tryCloud(ctx context.Context) {
	var answering string
	var header http.Header
	for _, text := range n.config.Cloud {
		address, _ := endpoint.Parse(text) // Validate has parsed it
		if answer := n.tryAddress(ctx, address); answer != nil {
			answering, header = address, answer
		}
	}
	if header == nil {
		n.Skip("clock", "no cloud has answered")
	} else {
		n.CompareClock("the cloud", header)
	}
	n.tryIdentity(ctx, answering)
}

// pins are those of the clouds that the node has joined, or would join.
func (n *node) pins() (pins []string) {
	if joined := identity.Peek(n.dir); joined != nil {
		pins = append(pins, joined.Pin)
	}
	credentials, _ := n.sources.Credentials() // tryIdentity tells why there is none
	for _, credential := range credentials {
		pins = append(pins, credential.Pin)
	}
	if pins == nil {
		return []string{n.config.CloudCAPin}
	}
	return pins
}

// tryAddress returns nil unless the node's cloud answers.
func (n *node) tryAddress(ctx context.Context, address string) http.Header {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	for _, pin := range n.pins() {
		switch header, err := dialer.Greet(ctx, address, pin); {
		case err == nil:
			n.Pass("address", "the cloud answers at "+address)
			return header
		case !errors.Is(err, endpoint.ErrOtherCloud):
			n.Fail("address", address+": "+err.Error(), "Check that the relay runs in the cloud, and that this node can reach the address: DNS, firewall, HTTPS_PROXY.")
			return nil
		case pin == "":
			n.Skip("address", "a server answers at "+address+", but without a token or a pin the node cannot tell whether it is the cloud")
			return nil
		}
	}
	n.Fail("address", address+": "+endpoint.ErrOtherCloud.Error(),
		"Check the port, and that no load balancer or proxy ends TLS. Compare --cloud-ca-pin, or the token's first part, with `metarelay-cloud ca pin`.")
	return nil
}

// tryIdentity asks the cloud at an address, unless that is empty.
func (n *node) tryIdentity(ctx context.Context, address string) {
	joined := identity.Peek(n.dir)
	if joined != nil && joined.Name != n.config.NodeName {
		n.Fail("identity", fmt.Sprintf("the data directory belongs to node %q, not %q", joined.Name, n.config.NodeName), "Correct --node-name, or empty a --data-dir that was copied from another machine.")
		return
	}
	if err := n.dir.CheckKey(); err != nil {
		n.Warn("identity", "the node's key cannot be read: "+err.Error(), "Pass the edge's --encryption-key-file. The check of the link covers a running edge.")
		return
	}
	own, standing := identity.Load(n.dir, n.config.NodeName)
	if own != nil && address == "" {
		n.Skip("identity", "the node has joined, and no cloud has answered to confirm that")
		return
	}
	if own != nil {
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		var header http.Header
		header, standing = dialer.Greet(ctx, address, joined.Pin, own.Certificate)
		n.cloudUnable = header.Get(protocol.UnableHeader)
	}
	switch {
	case own != nil && standing == nil:
		n.admitted = true
		n.Pass("identity", "the node has joined, and the cloud admits it")
		n.tryJoinCertificate(ctx, address)
	case own != nil && !hub.Refused(standing):
		n.Fail("identity", standing.Error(), "Run `metarelay-cloud check`, and see the cloud's log.")
	default:
		n.tryJoin(ctx, address, standing)
	}
}

// tryJoin takes why the node's identity does not serve, or nil if it never had one.
func (n *node) tryJoin(ctx context.Context, address string, standing error) {
	credentials, credentialsErr := n.sources.Credentials()
	if credentialsErr == nil && address == "" {
		n.Skip("identity", "the node has a credential to join with, and no cloud has answered to confirm that")
		return
	}
	problems := []error{standing, credentialsErr}
	for _, credential := range credentials {
		switch err := n.checkJoin(ctx, address, credential); {
		case err == nil:
			n.admitted = true
			n.Pass("identity", "the cloud will let the node join")
			return
		case errors.Is(err, hub.ErrCannotTell) && credential.Token != "":
			n.Skip("identity", err.Error())
			return
		case standing == nil || err.Error() != standing.Error():
			problems = append(problems, err)
		}
	}
	problem := errors.Join(problems...)
	n.Fail("identity", problem.Error(), unlessDenied(problem,
		fmt.Sprintf("Mend the cause, or restart the edge with a token from `metarelay-cloud token create --node %s` as --token-file. That shuts out any other machine of this name.", n.config.NodeName)))
}

// tryJoinCertificate is for a node that has joined. Its settings may be a whole fleet's, and it needs them again if it loses its data directory.
func (n *node) tryJoinCertificate(ctx context.Context, address string) {
	if n.sources.CertFile == "" {
		return
	}
	credentials, err := identity.Sources{CertFile: n.sources.CertFile, KeyFile: n.sources.KeyFile, Pin: n.sources.Pin}.Credentials()
	if err == nil {
		err = n.checkJoin(ctx, address, credentials[0])
	}
	if err != nil {
		n.Warn("join", "the node could not join by its certificate now: "+err.Error(), unlessDenied(err, "Mend that before these settings go to a node that is yet to join."))
	}
}

// checkJoin asks the cloud whether it would admit the node with a credential.
func (n *node) checkJoin(ctx context.Context, address string, credential identity.Credential) error {
	csr, err := identity.TrialRequest(n.dir)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return dialer.CheckJoin(ctx, address, credential, protocol.JoinRequest{Node: n.config.NodeName, CSR: csr})
}
