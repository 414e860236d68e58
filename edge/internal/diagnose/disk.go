package diagnose

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// leastFree is room for the database's log, and for a view or two.
const leastFree = 16 << 20

func (n *node) tryDisk() {
	const writeAndSearch = 3
	dir := nearestExisting(n.config.DataDir)
	var disk syscall.Statfs_t
	err := syscall.Access(dir+"/.", writeAndSearch)
	if err == nil {
		err = syscall.Statfs(dir, &disk)
	}
	free := int64(disk.Bavail) * int64(disk.Bsize) //nolint:gosec,unconvert // the types differ by platform, and no disk is that large
	var stored int64
	if database, err := os.Stat(n.dir.Path("metarelay.db")); err == nil {
		stored = database.Size()
	}
	room := fmt.Sprintf("%s has %d MiB free", dir, free>>20)
	switch {
	case err != nil:
		n.Fail("disk", fmt.Sprintf("cannot write to %s: %v", dir, err), "Run this as the edge's user, and make --data-dir a directory on a writable disk.")
	case n.running != nil && n.running.Store != "":
		n.Fail("disk", n.running.Store, "Free space, or raise the budget that this names.")
	case free < leastFree:
		n.Fail("disk", room, "Free space, or move --data-dir.")
	case free+stored < n.config.DiskBudget:
		n.Warn("disk", room+", which is less than --disk-budget may take", "Free space, or lower --disk-budget.")
	default:
		n.Pass("disk", room)
	}
}

// nearestExisting is the directory, or the one in which the edge will make it.
func nearestExisting(dir string) string {
	for dir != filepath.Dir(dir) {
		if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		dir = filepath.Dir(dir)
	}
	return dir
}
