// Package diagnose is `metarelay-edge check`. It works with or without a running edge, and writes no file.
package diagnose

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/edge/internal/status"
	"github.com/metarelay/metarelay/internal/checklist"
)

// node is an edge's settings, and what the tries so far have found.
type node struct {
	*checklist.List
	config edge.Config
	// root is "/" but in tests. The other programs' files are under it.
	root    string
	sources identity.Sources
	dir     *datadir.Dir
	// connect says whether something on this machine listens at an address.
	connect func(ctx context.Context, address string) error

	// admitted says that a cloud has answered, and takes the node.
	admitted bool
	// cloudUnable is that cloud's word on why it cannot serve.
	cloudUnable string
	// running is nil unless an edge has told its status.
	running *status.Report
}

// Run tries an edge's settings.
func Run(ctx context.Context, list *checklist.List, config edge.Config, root string) {
	n := &node{List: list, config: config, root: root, connect: connect, sources: identity.Sources{
		Token: config.Token, TokenFile: config.TokenFile, CertFile: config.JoinCertFile, KeyFile: config.JoinKeyFile, Pin: config.CloudCAPin,
	}}
	if !n.trySettings() {
		return
	}
	n.tryCloud(ctx)
	n.tryRunning(ctx)
	n.tryDisk()
	beside := n.readEdgecore()
	n.tryCertificate(ctx, beside.podsDir())
	n.tryRights(ctx)
	n.tryEdgecore(ctx, beside)
	n.tryKubelet(ctx)
}

func (n *node) trySettings() bool {
	if err := n.config.Validate(); err != nil {
		n.Fail("settings", err.Error(), "Pass the edge's own --config or flags, and correct them.")
		return false
	}
	var key seal.Key
	var err error
	if n.config.EncryptionKeyFile != "" {
		if key, err = seal.ReadKey(n.config.EncryptionKeyFile); err != nil {
			n.Fail("settings", "--encryption-key-file: "+err.Error(), "Put the key there.")
			return false
		}
	}
	n.dir = datadir.Peek(n.config.DataDir, key)
	if n.config.NodeName == "" {
		if n.config.NodeName, err = n.sources.NodeName(n.dir); err != nil {
			n.Fail("identity", err.Error(), unlessDenied(err, "Wait until edgecore or the kubelet has its certificate, or correct the path. A node without one of its own name needs --node-name and a token."))
			return false
		}
	}
	n.Pass("settings", fmt.Sprintf("valid, for the node %q", n.config.NodeName))
	return true
}

func (n *node) path(name string) string { return filepath.Join(n.root, name) }

// unlessDenied returns a remedy, or another if the problem is only that this user may not read a file.
func unlessDenied(problem error, remedy string) string {
	if errors.Is(problem, fs.ErrPermission) {
		return "Run this as root."
	}
	return remedy
}
