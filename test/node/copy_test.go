//go:build linux && node

package node

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	// copyBytes is more than all the buffers on the way hold, so that a receiver that stalls stops the sender.
	copyBytes = 48 << 20
	// stallTime is for those buffers to fill.
	stallTime = time.Second
	pulseName = "pulse"
)

// These take the place of the tar that kubectl runs in the pod.
const (
	// stallingTar reads a megabyte, and no more until it is let go.
	stallingTar = `{ dd bs=1M count=1 iflag=fullblock 2>/dev/null; touch /tmp/stalled; until [ -e /tmp/go ]; do sleep 0.1; done; cat; } | /bin/tar "$@"`
	// lingeringTar does not end with its archive. Kubernetes would then close its connections with the archive's
	// end still in them, and the next ping would reset them. A slow receiver loses that end with no relay too.
	lingeringTar = `/bin/tar "$@"; sleep 3600`
)

func replaceTar(k kubectl, script string) {
	const tar = "/usr/local/bin/tar"
	k.shell(fmt.Sprintf("rm -f /tmp/* %[1]s; mkdir -p %[2]s; echo '#!/bin/sh\n%[3]s' >%[1]s; chmod +x %[1]s", tar, path.Dir(tar), script))
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data) // it never fails
	return data
}

func testCopyUp(k kubectl) {
	data, source := noise(copyBytes), filepath.Join(k.T.TempDir(), "up")
	k.Must(os.WriteFile(source, data, 0o600))
	replaceTar(k, stallingTar)
	p := newPulse(k)
	cp, _ := k.start("cp", source, pod+":/tmp/up")
	k.shell("until [ -e /tmp/stalled ]; do sleep 0.1; done")
	p.beatThroughStall(cp)
	k.shell("touch /tmp/go")
	p.beatUntilDone(cp)
	expectChecksum(k, "/tmp/up", data)
}

func testCopyDown(k kubectl) {
	replaceTar(k, lingeringTar)
	k.shell(fmt.Sprintf("head -c %d /dev/urandom >/tmp/down", copyBytes))
	// kubectl writes into a pipe, and so can take no more while the test does not read.
	target := filepath.Join(k.T.TempDir(), "down")
	k.Must(syscall.Mkfifo(target, 0o600))
	pipe, err := os.OpenFile(target, os.O_RDWR, 0)
	k.Must(err)
	defer pipe.Close()
	k.Must(pipe.SetReadDeadline(time.Now().Add(2 * site.Patience)))
	p, data := newPulse(k), make([]byte, copyBytes)
	cp, _ := k.start("cp", pod+":/tmp/down", target)
	_, err = io.ReadFull(pipe, data[:1<<20])
	k.Must(err)
	p.beatThroughStall(cp)
	rest := make(chan error, 1)
	go func() {
		_, err := io.ReadFull(pipe, data[1<<20:])
		rest <- err
	}()
	p.beatUntilDone(cp)
	k.Must(<-rest)
	expectChecksum(k, "/tmp/down", data)
}

func expectChecksum(k kubectl, file string, data []byte) {
	k.T.Helper()
	inPod, _, _ := strings.Cut(k.shell("sha256sum "+file), " ")
	if here := fmt.Sprintf("%x", sha256.Sum256(data)); inPod != here {
		k.T.Errorf("the checksum is %s in the pod, and %s here", inPod, here)
	}
}

// pulse changes an object in the cluster, and sees each change arrive by a watch through the server that carries a copy.
type pulse struct {
	*site.Site
	watch *api.Watch
}

func newPulse(k kubectl) pulse {
	return pulse{k.Site, k.Watch(k.server, k.Path("configmaps"))}
}

func (p pulse) beat() {
	p.T.Helper()
	version := p.SetValue(pulseName, rand.Text()).Version()
	p.Until("an event to pass the copy", func() bool {
		return slices.ContainsFunc(p.watch.Changes(), func(e api.Event) bool { return e.Version == version })
	})
}

func (p pulse) beatThroughStall(cp *process.Process) {
	p.T.Helper()
	for began := time.Now(); time.Since(began) < stallTime; {
		p.beat()
	}
	p.beat()
	p.Must(site.Expect(cp.Running(), "the copy ended while its receiver stalled"))
}

func (p pulse) beatUntilDone(cp *process.Process) {
	p.T.Helper()
	p.Until("the copy to end", func() bool {
		p.beat()
		return !cp.Running()
	})
	code := cp.Wait(site.Patience)
	p.Must(errors.Join(site.Expect(code == 0, "kubectl cp ended with %d", code), site.Expect(!p.watch.Ended(), "the watch ended")))
}
