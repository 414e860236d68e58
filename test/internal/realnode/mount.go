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

// bind is a bind mount in two steps, between which its source may be hidden.
type bind struct {
	from, to string
	tree     int
	isDir    bool
}

func (b *bind) open() error {
	info, err := os.Stat(b.from)
	if err != nil {
		return err
	}
	b.isDir = info.IsDir()
	b.tree, err = unix.OpenTree(unix.AT_FDCWD, b.from, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	return os.NewSyscallError("open_tree "+b.from, err)
}

func (b *bind) attach() error {
	if err := b.makeTarget(); err != nil {
		return err
	}
	return os.NewSyscallError("move_mount "+b.to, unix.MoveMount(b.tree, "", unix.AT_FDCWD, b.to, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

func (b *bind) makeTarget() error {
	if b.isDir {
		return os.MkdirAll(b.to, 0o750)
	}
	if err := os.MkdirAll(filepath.Dir(b.to), 0o750); err != nil {
		return err
	}
	return os.WriteFile(b.to, nil, 0o600)
}
