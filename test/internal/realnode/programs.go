//go:build linux

package realnode

import (
	"context"
	"os"
	"path/filepath"

	"github.com/metarelay/metarelay/test/internal/tools"
)

// programs are where a node's are on the host.
type programs struct {
	// Debian has the files of Debian's packages.
	Debian           string
	Busybox, Kubelet string
}

func findPrograms(ctx context.Context, say tools.Say) (p programs, err error) {
	if p.Kubelet, err = tools.Find(ctx, "kubelet", say); err != nil {
		return p, err
	}
	if p.Debian, err = tools.Debian(ctx, say, "containerd", "runc", "containernetworking-plugins", "busybox-static"); err != nil {
		return p, err
	}
	// Debian 13 has moved it.
	for _, dir := range []string{"bin", "usr/bin"} {
		p.Busybox = filepath.Join(p.Debian, dir, "busybox")
		if _, err = os.Stat(p.Busybox); err == nil {
			break
		}
	}
	return p, err
}
