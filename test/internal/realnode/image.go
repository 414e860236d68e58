//go:build linux

package realnode

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/metarelay/metarelay/test/internal/relay"
)

// The images that every node has.
const (
	registry = "metarelay.test"
	// Image has busybox and each of its commands in /bin. Without a command it sleeps, so it is the pause image too.
	Image = registry + "/busybox:1"
	// ProbeImage has the program of the package probe.
	ProbeImage = registry + "/probe:1"

	dnsImage        = registry + "/coredns:1"
	relayRepository = registry + "/metarelay"
	relayTag        = "test"
)

// image has one layer.
type image struct {
	name string
	// root is a directory that the layer begins with, if any.
	root string
	// programs go into /usr/local/bin, by name.
	programs map[string]string
	// aliases are links in /bin to the program busybox.
	aliases []string
	user    string
	// command sleeps if it is nil.
	command []string
}

// ProgramImage is an image of static programs, which starts the first.
type ProgramImage struct {
	Name     string
	Programs []string
}

func (p ProgramImage) image() image {
	i := image{name: p.Name, programs: map[string]string{}, command: []string{filepath.Base(p.Programs[0])}}
	for _, program := range p.Programs {
		i.programs[filepath.Base(program)] = program
	}
	return i
}

// writeImages fills a directory with the images, in Docker's archive format.
func writeImages(ctx context.Context, dir string, p programs, binaries relay.Binaries, version string, more []ProgramImage) error {
	busybox := filepath.Join(p.Debian, "usr/bin/busybox")
	commands, err := exec.CommandContext(ctx, busybox, "--list").Output()
	if err != nil {
		return err
	}
	images := []image{
		{name: Image, programs: map[string]string{"busybox": busybox}, aliases: strings.Fields(string(commands))},
		{name: ProbeImage, programs: map[string]string{"probe": os.Getenv(probeVariable)}},
		{name: dnsImage, programs: map[string]string{"coredns": p.CoreDNS}},
		{name: registry + "/kube-proxy:" + version, root: p.Nftables, programs: map[string]string{"kube-proxy": p.KubeProxy}},
		// As deploy/Dockerfile makes it.
		{name: relayRepository + ":" + relayTag, programs: map[string]string{"metarelay-cloud": binaries.Cloud, "metarelay-edge": binaries.Edge}, user: "65532:65532"},
	}
	for _, p := range more {
		images = append(images, p.image())
	}
	for _, i := range images {
		name, _, _ := strings.Cut(path.Base(i.name), ":")
		if err := i.write(filepath.Join(dir, name+".tar")); err != nil {
			return err
		}
	}
	return nil
}

func (i image) write(to string) error {
	layer, err := i.layer()
	if err != nil {
		return err
	}
	if i.command == nil {
		i.command = []string{"sleep", "2147483647"}
	}
	command, err := json.Marshal(i.command)
	if err != nil {
		return err
	}
	config := fmt.Appendf(nil, `{"architecture":%q,"os":"linux","config":{"User":%q,"Env":["PATH=/usr/local/bin:/usr/sbin:/bin"],"Cmd":%s},
		"rootfs":{"type":"layers","diff_ids":["sha256:%x"]}}`, runtime.GOARCH, i.user, command, sha256.Sum256(layer))
	manifest := fmt.Appendf(nil, `[{"Config":"config.json","RepoTags":[%q],"Layers":["layer.tar"]}]`, i.name)
	file, err := os.Create(to)
	if err != nil {
		return err
	}
	w := tar.NewWriter(file)
	return errors.Join(addFile(w, "layer.tar", layer), addFile(w, "config.json", config), addFile(w, "manifest.json", manifest), w.Close(), file.Close())
}

func (i image) layer() ([]byte, error) {
	var buffer bytes.Buffer
	w := tar.NewWriter(&buffer)
	err := w.WriteHeader(&tar.Header{Name: "tmp/", Typeflag: tar.TypeDir, Mode: 0o1777})
	if i.root != "" {
		err = errors.Join(err, w.AddFS(os.DirFS(i.root)))
	}
	for name, from := range i.programs {
		program, readErr := os.ReadFile(from)
		err = errors.Join(err, readErr, addFile(w, "usr/local/bin/"+name, program))
	}
	for _, alias := range i.aliases {
		err = errors.Join(err, w.WriteHeader(&tar.Header{Name: "bin/" + alias, Typeflag: tar.TypeSymlink, Linkname: "/usr/local/bin/busybox"}))
	}
	err = errors.Join(err, w.Close())
	return buffer.Bytes(), err
}

func addFile(w *tar.Writer, name string, content []byte) error {
	if err := w.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(content))}); err != nil {
		return err
	}
	_, err := w.Write(content)
	return err
}
