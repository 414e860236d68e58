//go:build linux

package realnode

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

func mount(source, target, kind string, flags uintptr) error {
	return os.NewSyscallError("mount "+target, unix.Mount(source, target, kind, flags, ""))
}

// fileSystem is a new one of some kind, or else a bind mount of a path of the host's.
type fileSystem struct {
	kind, options string
	from, to      string
	flags         uintptr
}

func (f fileSystem) mountUnder(root string) error {
	target := filepath.Join(root, f.to)
	if err := f.makeTarget(target); err != nil {
		return err
	}
	if f.kind != "" {
		return os.NewSyscallError("mount "+target, unix.Mount(f.kind, target, f.kind, f.flags, f.options))
	}
	if err := mount(f.from, target, "", unix.MS_BIND); err != nil || f.flags == 0 {
		return err
	}
	return mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|f.flags)
}

func (f fileSystem) makeTarget(target string) error {
	if source, err := os.Stat(f.from); err != nil || source.IsDir() {
		return os.MkdirAll(target, 0o755)
	}
	return os.WriteFile(target, nil, 0o600)
}
