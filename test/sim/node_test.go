package sim

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/test/internal/clients"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/sim/internal/memnet"
)

// node is one metarelay-edge with its link, through all its restarts.
type node struct {
	// Fixed.
	*clients.Node
	network *memnet.Network
	link    *faultlink.Link
	// usual are the link's conditions between faults.
	usual faultlink.Conditions
	// stillness is shared by all nodes, as only one goroutine may be in synctest.Wait.
	stillness chan struct{}

	// Owned by whoever injects the node's faults.
	config edge.Config
	life   *life
	relay  *edge.Relay

	crash atomic.Pointer[crash]
}

// crash is a kill that waits for a commit.
type crash struct {
	life    *life
	commits atomic.Int64
	done    chan struct{}
}

func (w *world) newNode(name string, p nodePlan) *node {
	ip := fmt.Sprint("127.0.3.", len(w.History().Nodes)+1)
	proxy := w.network.NewHost()
	listener, err := proxy.Listen(context.Background(), "tcp", ip+":1")
	must(err)
	n := &node{network: w.network, stillness: w.stillness, usual: faultlink.Conditions{Delay: p.Delay}, config: edge.DefaultConfig()}
	n.link = faultlink.StartOn(listener, proxy.Dial, pick(w.random, w.replicas...).config.Listen)
	n.link.Set(n.usual)

	c := &n.config
	c.Cloud, c.NodeName, c.Token, c.DataDir = []string{n.link.Address}, name, w.token, filepath.Join(w.dir, name)
	c.Listen, c.InsecureListen, c.AdminListen = ip+":10551", ip+":10550", ip+":10552"
	p.configure(c)
	n.Node = &clients.Node{
		Name: name, Settings: p.Settings, LinkBytes: n.link.Bytes,
		API: client(w.network, "http://"+c.InsecureListen, ""), Admin: client(w.network, "http://"+c.AdminListen, ""),
	}
	if p.WithToken {
		n.API = client(w.network, "https://"+c.Listen, "user")
	}
	w.Add(n.Node)
	n.start()
	return n
}

func (n *node) start() {
	n.life = newLife(n.network, n.config.Listen, n.committed)
	var err error
	n.relay, err = edge.Register(n.config)
	must(err)
}

// kill is kill -9 at a moment when the edge waits for something.
func (n *node) kill() {
	n.stillness <- struct{}{}
	synctest.Wait()
	n.die()
	<-n.stillness
	n.bury()
}

// killAfterCommits is kill -9 straight after a commit. If too few come within a time, it is kill.
func (n *node) killAfterCommits(commits int, within time.Duration) {
	c := &crash{life: n.life, done: make(chan struct{})}
	c.commits.Store(int64(commits))
	n.crash.Store(c)
	select {
	case <-c.done:
	case <-time.After(within):
	}
	if n.crash.CompareAndSwap(c, nil) {
		n.kill()
		return
	}
	<-c.done
	n.bury()
}

func (n *node) committed(by *life) {
	if c := n.crash.Load(); c != nil && c.life == by && c.commits.Add(-1) == 0 && n.crash.CompareAndSwap(c, nil) {
		n.die()
		close(c.done)
	}
}

// die silences the edge and keeps its files as they are now. Its goroutines go on, with files that nobody will read.
func (n *node) die() {
	n.life.host.Kill()
	copyDirectory(n.config.DataDir, n.config.DataDir+".next")
}

// bury puts the files from the moment of death in place for the next start.
func (n *node) bury() {
	n.life.stop()
	must(n.relay.Wait())
	must(os.RemoveAll(n.config.DataDir))
	must(os.Rename(n.config.DataDir+".next", n.config.DataDir))
}

func copyDirectory(from, to string) {
	must(filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		target := to + strings.TrimPrefix(path, from)
		if err == nil && entry.IsDir() {
			return os.Mkdir(target, 0o700)
		}
		content, err := os.ReadFile(path)
		// A small file may be in the middle of its replacement.
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return errors.Join(err, os.WriteFile(target, content, 0o600))
	}))
}
