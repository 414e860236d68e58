package tools

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// aptConfig keeps apt to one directory. The hooks would tidy the host's own caches.
const aptConfig = `Dir::State::Lists "%[1]s/lists";
Dir::Cache "%[1]s/cache";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
`

// Debian returns a directory in the user's cache that has the files of some packages, without
// their dependencies. Nothing is installed on the host, and no package's script is run.
func Debian(ctx context.Context, say Say, packages ...string) (string, error) {
	cache, unlock, err := lockCache()
	if err != nil {
		return "", err
	}
	defer unlock()
	root := filepath.Join(cache, fmt.Sprintf("debian-%08x", crc32.ChecksumIEEE([]byte(strings.Join(packages, " ")))))
	if exists(root) {
		return root, nil
	}
	if _, err := exec.LookPath("apt-get"); err != nil {
		return "", fmt.Errorf("%s come from Debian's packages: %w", strings.Join(packages, ", "), err)
	}
	say("Unpacking Debian's %s into %s", strings.Join(packages, ", "), root)
	work, err := os.MkdirTemp(cache, "apt-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	archives, err := download(ctx, work, packages)
	if err != nil {
		return "", err
	}
	unpacked := filepath.Join(work, "root")
	for _, archive := range archives {
		if err := Run(ctx, work, nil, "dpkg", "-x", archive, unpacked); err != nil {
			return "", err
		}
	}
	return root, os.Rename(unpacked, root)
}

func download(ctx context.Context, dir string, packages []string) ([]string, error) {
	config := filepath.Join(dir, "apt.conf")
	if err := errors.Join(
		os.WriteFile(config, fmt.Appendf(nil, aptConfig, dir), 0o600),
		os.MkdirAll(filepath.Join(dir, "lists", "partial"), 0o750),
		os.MkdirAll(filepath.Join(dir, "cache"), 0o750),
	); err != nil {
		return nil, err
	}
	// A source that fails matters only if the packages are then missing.
	updateErr := Run(ctx, dir, nil, "apt-get", "-c", config, "update")
	if err := Run(ctx, dir, nil, "apt-get", append([]string{"-c", config, "download"}, packages...)...); err != nil {
		return nil, errors.Join(updateErr, err)
	}
	return filepath.Glob(filepath.Join(dir, "*.deb"))
}
