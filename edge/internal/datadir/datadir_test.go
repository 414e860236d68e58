package datadir

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/edge/internal/seal"
)

func TestOnlyADirectoryThatNobodyElseUsesIsMadePrivate(t *testing.T) {
	for shared, want := range map[bool]fs.FileMode{false: 0o700, true: 0o755} {
		path := t.TempDir()
		err := os.Chmod(path, 0o755)
		if shared {
			err = errors.Join(err, os.WriteFile(filepath.Join(path, "theirs"), nil, 0o600))
		}
		dir, failed := Open(path, seal.Key{})
		if err := errors.Join(err, failed); err != nil {
			t.Fatal(err)
		}
		dir.Close()
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != want {
			t.Errorf("shared is %v, and the directory is %v, %v", shared, info, err)
		}
	}
}

func TestUnreadableUsageDoesNotKeepTheKeysFromBeingEncrypted(t *testing.T) {
	key, err := seal.NewKey([]byte(strings.Repeat("k", 32)))
	if err != nil {
		t.Fatal(err)
	}
	d := Peek(t.TempDir(), key)
	if err := os.Mkdir(d.Path(Usage), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := d.EncryptSecrets(); err != nil {
		t.Error(err)
	}
}
