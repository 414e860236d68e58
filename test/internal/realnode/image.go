//go:build linux

package realnode

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
)

// Image is on every node. It has busybox and each of its commands in /bin. Without a command it sleeps, so it is the pause image too.
const Image = "metarelay.test/busybox:1"

type entry struct {
	tar.Header
	content []byte
}

func file(name string, content []byte) entry {
	return entry{tar.Header{Name: name, Mode: 0o755, Size: int64(len(content))}, content}
}

func archive(entries ...entry) ([]byte, error) {
	var buffer bytes.Buffer
	w := tar.NewWriter(&buffer)
	for _, e := range entries {
		if err := w.WriteHeader(&e.Header); err != nil {
			return nil, err
		}
		if _, err := w.Write(e.content); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return buffer.Bytes(), err
}

// busyboxImage returns Image in Docker's archive format.
func busyboxImage(ctx context.Context, busybox string) ([]byte, error) {
	program, readErr := os.ReadFile(busybox)
	commands, listErr := exec.CommandContext(ctx, busybox, "--list").Output()
	if err := errors.Join(readErr, listErr); err != nil {
		return nil, err
	}
	entries := []entry{
		{Header: tar.Header{Name: "bin/", Typeflag: tar.TypeDir, Mode: 0o755}},
		{Header: tar.Header{Name: "tmp/", Typeflag: tar.TypeDir, Mode: 0o1777}},
		file("bin/busybox", program),
	}
	for _, command := range strings.Fields(string(commands)) {
		if command != "busybox" {
			entries = append(entries, entry{Header: tar.Header{Name: "bin/" + command, Typeflag: tar.TypeSymlink, Linkname: "busybox"}})
		}
	}
	layer, err := archive(entries...)
	if err != nil {
		return nil, err
	}
	config := fmt.Appendf(nil, `{"architecture":%q,"os":"linux","config":{"Env":["PATH=/usr/local/bin:/bin"],"Cmd":["sleep","2147483647"]},
		"rootfs":{"type":"layers","diff_ids":["sha256:%x"]}}`, runtime.GOARCH, sha256.Sum256(layer))
	manifest := fmt.Appendf(nil, `[{"Config":"config.json","RepoTags":[%q],"Layers":["layer.tar"]}]`, Image)
	return archive(file("layer.tar", layer), file("config.json", config), file("manifest.json", manifest))
}
