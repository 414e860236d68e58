// Package datadir owns the node's data directory: that one process has it, that
// it is private, that a small file in it is either whole or absent, and that keys are encrypted if they can be.
package datadir

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/seal"
)

// Dir is a locked data directory.
type Dir struct {
	path string
	lock *os.File
	key  seal.Key
}

// Open makes the directory if it is missing, and locks it until Close or the process's end. One that
// has been used before may be read-only. If its secrets need another key, it is refused and not changed.
func Open(path string, key seal.Key) (*Dir, error) {
	d := &Dir{path: path, key: key}
	if err := d.CheckKey(); err != nil {
		return nil, fmt.Errorf("cannot open the data directory %s: %w", path, err)
	}
	err := os.MkdirAll(path, 0o700)
	if err == nil {
		const writeAndSearch = 3
		err = syscall.Access(path, writeAndSearch)
	}
	if err == nil {
		d.lock, err = os.OpenFile(d.Path("lock"), os.O_RDWR|os.O_CREATE, 0o600)
	}
	if err != nil {
		var unused error
		if d.lock, unused = os.Open(d.Path("lock")); unused != nil {
			return nil, fmt.Errorf("cannot write to the data directory %s: %w", path, err)
		}
	}
	if err := syscall.Flock(int(d.lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		d.Close()
		if errors.Is(err, syscall.EWOULDBLOCK) {
			return nil, fmt.Errorf("the data directory %s is in use by another metarelay-edge", path)
		}
		return nil, fmt.Errorf("cannot lock the data directory %s: %w", path, err)
	}
	// In a directory that others use too, or that another user owns, the files' own modes must do.
	if entries, _ := os.ReadDir(path); len(entries) == 1 {
		_ = os.Chmod(path, 0o700) //nolint:gosec // a directory needs its search bit
	}
	return d, nil
}

// Peek returns a directory for reading only, which an edge may be using and which need not exist.
func Peek(path string, key seal.Key) *Dir { return &Dir{path: path, key: key} }

// Close unlocks the directory.
func (d *Dir) Close() { _ = d.lock.Close() }

// Path returns the path of a file in the directory.
func (d *Dir) Path(name string) string { return filepath.Join(d.path, name) }

// Read returns nil for a file that does not exist.
func (d *Dir) Read(name string) ([]byte, error) {
	content, err := d.readFile(name)
	return d.decrypt(name, content), err
}

func (d *Dir) readFile(name string) ([]byte, error) {
	content, err := os.ReadFile(d.Path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return content, err
}

// Write replaces a file, and returns when the new one would survive a power cut.
func (d *Dir) Write(name string, content []byte) error {
	temporary := d.Path(name + ".new")
	file, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(d.encrypt(name, content))
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return errors.Join(err, os.Remove(temporary))
	}
	if err := os.Rename(temporary, d.Path(name)); err != nil {
		return err
	}
	parent, err := os.Open(d.path)
	if err != nil {
		return err
	}
	return errors.Join(parent.Sync(), parent.Close())
}

// Key returns the random key in a file, which it makes on first use.
func (d *Dir) Key(name string) ([]byte, error) {
	const size = 32
	key, err := d.Read(name)
	if err != nil || len(key) == size {
		return key, err
	}
	key = make([]byte, size)
	rand.Read(key)
	if err := d.Write(name, key); err != nil {
		klog.ErrorS(err, "Cannot store a new key; the next start will have another", "file", name)
	}
	return key, nil
}
