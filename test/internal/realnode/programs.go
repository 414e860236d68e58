//go:build linux

package realnode

import (
	"context"
	"errors"

	"github.com/metarelay/metarelay/test/internal/tools"
)

// programs are where the nodes' are on the host.
type programs struct {
	// Debian is a root file system for a node, and Nftables one for kube-proxy.
	Debian, Nftables                     string
	Kubelet, Kubeadm, KubeProxy, CoreDNS string
}

func findPrograms(ctx context.Context, say tools.Say) (p programs, err error) {
	for name, path := range map[string]*string{"kubelet": &p.Kubelet, "kubeadm": &p.Kubeadm, "kube-proxy": &p.KubeProxy, "coredns": &p.CoreDNS} {
		if *path, err = tools.Find(ctx, name, say); err != nil {
			return p, err
		}
	}
	var nodeErr, proxyErr error
	p.Debian, nodeErr = tools.Debian(ctx, say, "systemd", "containerd", "runc", "containernetworking-plugins", "nftables", "busybox-static", "dash", "coreutils", "mount", "sed", "grep")
	// Without netbase, nft lists protocols by number, and kube-proxy deletes its own rules as strangers.
	p.Nftables, proxyErr = tools.Debian(ctx, say, "nftables", "netbase")
	return p, errors.Join(nodeErr, proxyErr)
}
