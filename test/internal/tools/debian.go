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

// aptConfig keeps apt to one directory. It believes that nothing is installed, and so fetches every dependency.
// The hooks would tidy the host's own caches.
const aptConfig = `Dir::State "%[1]s";
Dir::State::Lists "%[1]s/lists";
Dir::State::status "%[1]s/status";
APT::Install-Recommends "false";
Dir::Cache "%[1]s/cache";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
`

// Debian returns a directory in the user's cache that has the files of some packages and of their
// dependencies, with every program and library under usr. Nothing is installed on the host, and no package's script is run.
func Debian(ctx context.Context, say Say, packages ...string) (string, error) {
	cache, unlock, err := lockCache()
	if err != nil {
		return "", err
	}
	defer unlock()
	root := filepath.Join(cache, fmt.Sprintf("debian-root-%08x", crc32.ChecksumIEEE([]byte(strings.Join(packages, " ")))))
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
	if err := MergeUsr(unpacked); err != nil {
		return "", err
	}
	for _, archive := range archives {
		// dpkg -x would replace the links with directories.
		const unpack = `dpkg --fsys-tarfile "$0" >files.tar && tar -xf files.tar --keep-directory-symlink -C "$1"`
		if err := Run(ctx, work, nil, "sh", "-c", unpack, archive, unpacked); err != nil {
			return "", err
		}
	}
	return root, os.Rename(unpacked, root)
}

// MergeUsr begins a root file system in which bin, sbin, lib and lib64 are links into usr.
func MergeUsr(root string) error {
	// These are mount points, which cannot be made once usr is read-only.
	err := errors.Join(os.MkdirAll(filepath.Join(root, "usr/local"), 0o755), os.MkdirAll(filepath.Join(root, "usr/lib/modules"), 0o755))
	for _, dir := range []string{"bin", "sbin", "lib", "lib64"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(root, "usr", dir), 0o755), os.Symlink("usr/"+dir, filepath.Join(root, dir)))
	}
	return err
}

func download(ctx context.Context, dir string, packages []string) ([]string, error) {
	config := filepath.Join(dir, "apt.conf")
	if err := errors.Join(
		os.WriteFile(config, fmt.Appendf(nil, aptConfig, dir), 0o600),
		os.MkdirAll(filepath.Join(dir, "lists", "partial"), 0o750),
		os.MkdirAll(filepath.Join(dir, "cache", "archives", "partial"), 0o750),
		os.WriteFile(filepath.Join(dir, "status"), nil, 0o600),
	); err != nil {
		return nil, err
	}
	// A source that fails matters only if the packages are then missing.
	updateErr := Run(ctx, dir, nil, "apt-get", "-c", config, "update")
	if err := Run(ctx, dir, nil, "apt-get", append([]string{"-c", config, "install", "--download-only", "--yes"}, packages...)...); err != nil {
		return nil, errors.Join(updateErr, err)
	}
	return filepath.Glob(filepath.Join(dir, "cache", "archives", "*.deb"))
}
