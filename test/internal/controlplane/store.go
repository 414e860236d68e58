package controlplane

import (
	"context"
	"os"
	"path/filepath"
	"strconv"

	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// store is an etcd or a kine.
type store struct {
	*process.Process
	etcdClient
	dataDir string
	// member are the flags that make an etcd a cluster of one.
	member []string
}

func newStore(path, dataDir string) *store {
	s := &store{etcdClient: newEtcdClient(process.FreeAddress()), dataDir: dataDir}
	s.Process = &process.Process{Path: path, Log: dataDir + ".log", Ready: func(ctx context.Context) error {
		_, err := s.revision(ctx)
		return err
	}}
	return s
}

func newEtcd(ctx context.Context, dataDir string, say tools.Say) (*store, error) {
	path, err := tools.Find(ctx, "etcd", say)
	if err != nil {
		return nil, err
	}
	s, peerURL := newStore(path, dataDir), "http://"+process.FreeAddress()
	s.member = []string{"--data-dir=" + dataDir, "--initial-advertise-peer-urls=" + peerURL, "--initial-cluster=default=" + peerURL}
	s.Args = append([]string{
		"--listen-client-urls=" + s.url(), "--advertise-client-urls=" + s.url(), "--listen-peer-urls=" + peerURL, "--unsafe-no-fsync", "--log-level=warn",
	}, s.member...)
	return s, nil
}

func newKine(ctx context.Context, dataDir string, say tools.Say) (*store, error) {
	path, err := tools.Find(ctx, "kine", say)
	if err != nil {
		return nil, err
	}
	s := newStore(path, dataDir)
	// With no endpoint, kine keeps an SQLite database under its working directory.
	s.Dir = dataDir
	s.Args = []string{
		"--listen-address=" + s.address, "--metrics-bind-address=0",
		// As k3s sets it.
		"--watch-progress-notify-interval=5s",
		// Otherwise a test's compaction would spare the last thousand revisions, which is all of them.
		"--compact-min-retain=0",
	}
	return s, os.MkdirAll(dataDir, 0o700)
}

// advance makes a new etcd's revisions begin at VersionGap. Only a restore can do that without as many writes.
func (s *store) advance(ctx context.Context, say tools.Say) error {
	etcdutl, err := tools.Find(ctx, "etcdutl", say)
	if err != nil {
		return err
	}
	if err := s.Start(ctx); err != nil {
		return err
	}
	_ = s.Stop() // it exits by the signal
	empty := s.dataDir + "-empty"
	if err := os.Rename(s.dataDir, empty); err != nil {
		return err
	}
	return tools.Run(ctx, "", nil, etcdutl, append([]string{
		"snapshot", "restore", filepath.Join(empty, "member", "snap", "db"), "--skip-hash-check", "--mark-compacted", "--bump-revision=" + strconv.Itoa(VersionGap),
	}, s.member...)...)
}
