// Package controlplane runs a real etcd and kube-apiserver on loopback, with the
// Node and RBAC authorizers unless a test configures others.
package controlplane

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// Plane is a running control plane.
type Plane struct {
	Dir string
	// Admin is in system:masters.
	Admin api.Client
	// Kubeconfig is Admin's. CAFile verifies the apiserver, and is the cluster's signer too.
	Kubeconfig, CAFile string

	Etcd, APIServer *process.Process
	etcd            api.Client
	say             tools.Say
}

// Start starts a control plane that keeps its files in dir.
func Start(ctx context.Context, dir string, say tools.Say, apiserverFlags ...string) (*Plane, error) {
	etcd, err := tools.Find(ctx, "etcd", say)
	if err != nil {
		return nil, err
	}
	apiserver, err := tools.Find(ctx, "kube-apiserver", say)
	if err != nil {
		return nil, err
	}
	address, etcdURL, peerURL := process.FreeAddress(), "http://"+process.FreeAddress(), "http://"+process.FreeAddress()
	p := &Plane{Dir: dir, Admin: api.New("https://"+address, rand.Text()), etcd: api.New(etcdURL, ""), say: say}
	p.Kubeconfig, p.CAFile = p.path("admin.kubeconfig"), p.path("ca.crt")
	if err := errors.Join(
		p.writeKeys(),
		os.WriteFile(p.path("tokens.csv"), []byte(p.Admin.Token+",admin,admin,system:masters\n"), 0o600),
		p.Admin.WriteKubeconfig(p.Kubeconfig, p.CAFile),
	); err != nil {
		return nil, err
	}
	p.Etcd = &process.Process{Path: etcd, Log: p.path("etcd.log"), Args: []string{
		"--data-dir=" + p.path("etcd"), "--listen-client-urls=" + etcdURL, "--advertise-client-urls=" + etcdURL,
		"--listen-peer-urls=" + peerURL, "--initial-advertise-peer-urls=" + peerURL, "--initial-cluster=default=" + peerURL,
		"--unsafe-no-fsync", "--log-level=warn",
	}, Ready: func(ctx context.Context) error { return p.etcd.Get(ctx, "/health").Err() }}
	_, port, _ := net.SplitHostPort(address) // it has a port
	if !slices.ContainsFunc(apiserverFlags, func(flag string) bool { return strings.HasPrefix(flag, "--authorization-config=") }) {
		apiserverFlags = append([]string{"--authorization-mode=Node,RBAC"}, apiserverFlags...)
	}
	p.APIServer = &process.Process{Path: apiserver, Log: p.path("kube-apiserver.log"), Args: append([]string{
		"--etcd-servers=" + etcdURL, "--bind-address=127.0.0.1", "--secure-port=" + port,
		"--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/16",
		"--tls-cert-file=" + p.path("apiserver.crt"), "--tls-private-key-file=" + p.path("apiserver.key"), "--client-ca-file=" + p.CAFile,
		"--token-auth-file=" + p.path("tokens.csv"), "--disable-admission-plugins=ServiceAccount",
		"--service-account-issuer=https://kubernetes.default.svc", "--service-account-key-file=" + p.path("sa.key"),
		"--service-account-signing-key-file=" + p.path("sa.key"), "--allow-privileged",
	}, apiserverFlags...), Ready: func(ctx context.Context) error {
		return errors.Join(p.Admin.Get(ctx, "/readyz").Err(), p.Admin.Get(ctx, "/api/v1/namespaces/default").Err())
	}}
	say("Starting etcd and kube-apiserver")
	if err := p.start(ctx); err != nil {
		p.Stop()
		return nil, err
	}
	return p, nil
}

func (p *Plane) path(name string) string { return filepath.Join(p.Dir, name) }

func (p *Plane) start(ctx context.Context) error {
	if err := p.Etcd.Start(ctx); err != nil {
		return err
	}
	return p.APIServer.Start(ctx)
}

// Stop kills the control plane.
func (p *Plane) Stop() {
	p.APIServer.Kill()
	p.Etcd.Kill()
}

// Compact makes etcd forget its history.
func (p *Plane) Compact(ctx context.Context) error {
	revision := p.etcd.Do(ctx, http.MethodPost, "/v3/maintenance/status", "{}").Get("header.revision").Int()
	answer := p.etcd.Do(ctx, http.MethodPost, "/v3/kv/compaction", fmt.Sprintf(`{"revision":%d,"physical":true}`, revision))
	if strings.Contains(string(answer.Body), "has been compacted") {
		return nil
	}
	return answer.Err()
}

// Backup restarts the control plane, and copies etcd's data while it is down.
func (p *Plane) Backup(ctx context.Context) error { return p.copyData(ctx, "etcd", "backup") }

// Restore restarts the control plane on the backup.
func (p *Plane) Restore(ctx context.Context) error { return p.copyData(ctx, "backup", "etcd") }

func (p *Plane) copyData(ctx context.Context, from, to string) error {
	p.APIServer.Kill()
	_ = p.Etcd.Stop() // it exits by the signal
	if err := errors.Join(os.RemoveAll(p.path(to)), os.CopyFS(p.path(to), os.DirFS(p.path(from)))); err != nil {
		return err
	}
	return p.start(ctx)
}

// ControllerManager returns a kube-controller-manager, not yet started, that calls the given server.
func (p *Plane) ControllerManager(ctx context.Context, dir string, server api.Client, controllers string) (*process.Process, error) {
	path, err := tools.Find(ctx, "kube-controller-manager", p.say)
	if err != nil {
		return nil, err
	}
	kubeconfig := filepath.Join(dir, "controller-manager.kubeconfig")
	return &process.Process{Path: path, Log: filepath.Join(dir, "kube-controller-manager.log"), Args: []string{
		"--kubeconfig=" + kubeconfig, "--controllers=" + controllers, "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200",
		"--cluster-signing-cert-file=" + p.CAFile, "--cluster-signing-key-file=" + p.path("ca.key"),
	}}, server.WriteKubeconfig(kubeconfig, "")
}
