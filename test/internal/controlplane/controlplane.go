// Package controlplane runs a real etcd and kube-apiserver on loopback, with the
// Node and RBAC authorizers unless a test configures others. It has the other shapes of real clusters too.
package controlplane

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// Plane is a running control plane.
type Plane struct {
	Dir string
	// Admin is in system:masters. It calls APIServer, which never lags.
	Admin api.Client
	// Kubeconfig is Admin's, but leads through the balancer if there is one.
	// CAFile verifies the apiserver, and is the cluster's signer too.
	Kubeconfig, CAFile string

	// Etcd is kine in that shape.
	Etcd, APIServer *process.Process

	// These are set in the shape Balanced. LaggingAdmin calls Lagging.
	Balancer     *Balancer
	Lagging      *process.Process
	LaggingAdmin api.Client
	lagProxy     *lagProxy

	// stores begin with the main one.
	stores []*store
	say    tools.Say
}

// Start starts a control plane that keeps its files in dir. Its shape is that of ShapeVariable.
func Start(ctx context.Context, dir string, say tools.Say, apiserverFlags ...string) (*Plane, error) {
	return StartWith(ctx, dir, say, Options{Shape: Shape(os.Getenv(ShapeVariable)), APIServerFlags: apiserverFlags})
}

// starting has parallel tests start their planes in turn. A start takes a whole core, and many would starve the planes that run.
var starting = make(chan struct{}, max(1, runtime.NumCPU()/2))

// StartWith is Start with all options.
func StartWith(ctx context.Context, dir string, say tools.Say, options Options) (*Plane, error) {
	starting <- struct{}{}
	defer func() { <-starting }()
	p := &Plane{Dir: dir, Admin: api.New("https://"+process.FreeAddress(), rand.Text()), say: say}
	p.Kubeconfig, p.CAFile = p.path("admin.kubeconfig"), p.path("ca.crt")
	if err := p.setUp(ctx, options); err != nil {
		p.Stop()
		return nil, err
	}
	return p, nil
}

func (p *Plane) path(name string) string { return filepath.Join(p.Dir, name) }

func (p *Plane) setUp(ctx context.Context, options Options) error {
	if err := errors.Join(p.writeKeys(options.Address), os.WriteFile(p.path("tokens.csv"), []byte(p.Admin.Token+",admin,admin,system:masters\n"), 0o600)); err != nil {
		return err
	}
	if err := p.addStores(ctx, options.Shape); err != nil {
		return err
	}
	if err := p.addAPIServers(ctx, options); err != nil {
		return err
	}
	p.say("Starting %s and kube-apiserver", filepath.Base(p.Etcd.Path))
	if err := p.start(ctx); err != nil {
		return err
	}
	if p.Lagging == nil {
		return p.Admin.WriteKubeconfig(p.Kubeconfig, p.CAFile)
	}
	certificate, err := tls.LoadX509KeyPair(p.path("apiserver.crt"), p.path("apiserver.key"))
	if err != nil {
		return err
	}
	if p.Balancer, err = startBalancer(ctx, certificate, p.Admin, p.LaggingAdmin); err != nil {
		return err
	}
	return api.New(p.Balancer.url, p.Admin.Token).WriteKubeconfig(p.Kubeconfig, p.CAFile)
}

func (p *Plane) addStores(ctx context.Context, shape Shape) error {
	newMain := newEtcd
	if shape == Kine {
		newMain = newKine
	}
	main, err := newMain(ctx, p.path("etcd"), p.say)
	if err != nil {
		return err
	}
	p.Etcd, p.stores = main.Process, []*store{main}
	switch shape {
	case Plain, Balanced, Kine:
		return nil
	case EventsAhead, EventsBehind:
		events, err := newEtcd(ctx, p.path("etcd-events"), p.say)
		if err != nil {
			return err
		}
		p.stores = append(p.stores, events)
		return map[Shape]*store{EventsAhead: events, EventsBehind: main}[shape].advance(ctx, p.say)
	}
	return fmt.Errorf("no control plane has the shape %q", shape)
}

func (p *Plane) addAPIServers(ctx context.Context, options Options) error {
	path, err := tools.Find(ctx, "kube-apiserver", p.say)
	if err != nil {
		return err
	}
	if options.Address != nil {
		certFile, keyFile, err := p.ClientCertificate("kubelet-client", "kube-apiserver", "system:masters")
		if err != nil {
			return err
		}
		options.APIServerFlags = append([]string{
			"--bind-address=0.0.0.0", "--advertise-address=" + options.Address.String(), "--kubelet-preferred-address-types=InternalIP",
			"--kubelet-client-certificate=" + certFile, "--kubelet-client-key=" + keyFile,
			"--endpoint-reconciler-type=lease", "--enable-admission-plugins=NodeRestriction", "--enable-bootstrap-token-auth",
		}, options.APIServerFlags...)
	} else {
		// No controller makes the default accounts.
		options.APIServerFlags = append([]string{"--disable-admission-plugins=ServiceAccount"}, options.APIServerFlags...)
	}
	p.APIServer = p.newAPIServer(path, "kube-apiserver.log", p.Admin, p.stores[0].url(), options)
	if options.Shape != Balanced {
		return nil
	}
	if p.lagProxy, err = startLagProxy(ctx, p.stores[0].etcdClient); err != nil {
		return err
	}
	p.LaggingAdmin = api.New("https://"+process.FreeAddress(), p.Admin.Token)
	p.Lagging = p.newAPIServer(path, "kube-apiserver-lagging.log", p.LaggingAdmin, p.lagProxy.url, options)
	ready := p.Lagging.Ready
	p.Lagging.Ready = func(ctx context.Context) error {
		err := ready(ctx)
		p.lagProxy.lagging.Store(err == nil)
		return err
	}
	return nil
}

func (p *Plane) newAPIServer(path, log string, admin api.Client, etcdURL string, options Options) *process.Process {
	_, port, _ := net.SplitHostPort(strings.TrimPrefix(admin.URL, "https://")) // it has a port
	args := []string{
		"--etcd-servers=" + etcdURL, "--bind-address=127.0.0.1", "--secure-port=" + port,
		"--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/16",
		"--tls-cert-file=" + p.path("apiserver.crt"), "--tls-private-key-file=" + p.path("apiserver.key"), "--client-ca-file=" + p.CAFile,
		"--token-auth-file=" + p.path("tokens.csv"),
		"--service-account-issuer=https://kubernetes.default.svc", "--service-account-key-file=" + p.path("sa.key"),
		"--service-account-signing-key-file=" + p.path("sa.key"), "--allow-privileged",
	}
	if len(p.stores) > 1 {
		args = append(args, "--etcd-servers-overrides=/events#"+p.stores[1].url())
	}
	if !slices.ContainsFunc(options.APIServerFlags, func(flag string) bool { return strings.HasPrefix(flag, "--authorization-config=") }) {
		args = append(args, "--authorization-mode=Node,RBAC")
	}
	return &process.Process{Path: path, Log: p.path(log), Args: append(args, options.APIServerFlags...), Ready: func(ctx context.Context) error {
		return errors.Join(admin.Get(ctx, "/readyz").Err(), admin.Get(ctx, "/api/v1/namespaces/default").Err())
	}}
}

func (p *Plane) apiServers() []*process.Process {
	return slices.DeleteFunc([]*process.Process{p.APIServer, p.Lagging}, func(server *process.Process) bool { return server == nil })
}

// start starts the apiservers, and the stores that are not running.
func (p *Plane) start(ctx context.Context) error {
	for _, s := range p.stores {
		if s.Running() {
			continue
		}
		if err := s.Start(ctx); err != nil {
			return err
		}
	}
	var starts errgroup.Group
	for _, server := range p.apiServers() {
		starts.Go(func() error { return server.Start(ctx) })
	}
	return starts.Wait()
}

// Stop kills the control plane.
func (p *Plane) Stop() {
	if p.Balancer != nil {
		p.Balancer.close()
	}
	for _, server := range p.apiServers() {
		server.Kill()
	}
	if p.lagProxy != nil {
		p.lagProxy.close()
	}
	for _, s := range p.stores {
		s.Kill()
	}
}

// Compact makes each etcd forget its history.
func (p *Plane) Compact(ctx context.Context) error {
	for _, s := range p.stores {
		if err := s.compact(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Backup restarts the control plane, and copies the main etcd's data while it is down.
func (p *Plane) Backup(ctx context.Context) error { return p.copyData(ctx, "etcd", "backup") }

// Restore restarts the control plane on the backup.
func (p *Plane) Restore(ctx context.Context) error { return p.copyData(ctx, "backup", "etcd") }

func (p *Plane) copyData(ctx context.Context, from, to string) error {
	for _, server := range p.apiServers() {
		server.Kill()
	}
	_ = p.Etcd.Stop() // it exits by the signal
	p.stores[0].transport.CloseIdleConnections()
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

// AllControllers returns a kube-controller-manager, not yet started, that runs what kubeadm's does.
func (p *Plane) AllControllers(ctx context.Context) (*process.Process, error) {
	manager, err := p.ControllerManager(ctx, p.Dir, p.Admin, "*,bootstrapsigner")
	if err != nil {
		return nil, err
	}
	manager.Args = append(manager.Args,
		"--root-ca-file="+p.CAFile, "--service-account-private-key-file="+p.path("sa.key"), "--flex-volume-plugin-dir="+p.path("volume-plugins"))
	return manager, nil
}

// Scheduler returns a kube-scheduler that has not been started.
func (p *Plane) Scheduler(ctx context.Context) (*process.Process, error) {
	path, err := tools.Find(ctx, "kube-scheduler", p.say)
	return &process.Process{Path: path, Log: p.path("kube-scheduler.log"), Args: []string{"--kubeconfig=" + p.Kubeconfig, "--leader-elect=false", "--secure-port=0"}}, err
}
