// Package tools finds, installs or builds the programs that the tests and the demo run.
package tools

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
)

// Say is how the package tells what takes time.
type Say func(format string, args ...any)

type source struct {
	// conda are the packages on conda-forge that have the program, if any.
	conda []string
	// module is the directory under test/tools that pins its source, and pkg its main package.
	// A program without one is looked for on the PATH.
	module, pkg string
	// takes is how long the build takes on two cores.
	takes string
}

var kubernetes = []string{"kubernetes-server=1.34.3", "kubernetes-client=1.34.3"}

var sources = map[string]source{
	// Packaged etcd is 3.4, on which the apiserver refuses streaming lists.
	"etcd":                    {nil, "etcd", "go.etcd.io/etcd/server/v3", "a minute"},
	"etcdutl":                 {nil, "etcd", "go.etcd.io/etcd/etcdutl/v3", "a minute"},
	"kine":                    {nil, "kine", "github.com/k3s-io/kine", "two minutes"},
	"kube-apiserver":          {kubernetes, "kubernetes", "k8s.io/kubernetes/cmd/kube-apiserver", "eleven minutes"},
	"kubectl":                 {kubernetes, "kubernetes", "k8s.io/kubernetes/cmd/kubectl", "two minutes"},
	"kube-controller-manager": {kubernetes, "kubernetes", "k8s.io/kubernetes/cmd/kube-controller-manager", "three minutes"},
	"kubelet":                 {kubernetes, "kubernetes", "k8s.io/kubernetes/cmd/kubelet", "four minutes"},
	"kube-scheduler":          {kubernetes, "kubernetes", "k8s.io/kubernetes/cmd/kube-scheduler", "a minute"},
	"kube-proxy":              {kubernetes, "kubernetes", "k8s.io/kubernetes/cmd/kube-proxy", "a minute"},
	"kubeadm":                 {kubernetes, "kubernetes", "k8s.io/kubernetes/cmd/kubeadm", "a minute"},
	"coredns":                 {conda: []string{"coredns=1.8.4"}},
	"python":                  {conda: []string{"python-kubernetes=35.0.0"}},
	"apidiff":                 {nil, "apidiff", "golang.org/x/exp/cmd/apidiff", "half a minute"},
	"helm":                    {conda: []string{"kubernetes-helm=4.2.0"}},
	"prometheus":              {conda: []string{"prometheus=2.34.0"}},
	"golangci-lint":           {[]string{"golangci-lint=2.12.2"}, "lint", "github.com/golangci/golangci-lint/v2/cmd/golangci-lint", "four minutes"},
}

// Root returns the top of the checkout that the working directory is in.
func Root() string {
	dir, _ := os.Getwd() // without it, what uses the result fails and names the path
	for !exists(filepath.Join(dir, "test", "tools")) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	return dir
}

// Find returns a program's path. It looks in KUBEBUILDER_ASSETS, then in the user's
// cache, which it fills from conda-forge where micromamba is installed, and else from source.
func Find(ctx context.Context, name string, say Say) (string, error) {
	if assets := os.Getenv("KUBEBUILDER_ASSETS"); assets != "" && exists(filepath.Join(assets, name)) {
		return filepath.Join(assets, name), nil
	}
	from, known := sources[name]
	if !known {
		return "", fmt.Errorf("no source is known for %s", name)
	}
	cache, unlock, err := lockCache()
	if err != nil {
		return "", err
	}
	defer unlock()
	if path, err := from.install(ctx, cache, name, say); path != "" {
		return path, nil
	} else if err != nil {
		say("%v", err)
	}
	if from.module == "" {
		path, err := exec.LookPath(name)
		if err != nil {
			err = fmt.Errorf("install %s, or micromamba to fetch it: %w", name, err)
		}
		return path, err
	}
	return from.build(ctx, cache, name, say)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// lockCache keeps test packages that run at the same time from installing the same thing.
func lockCache() (dir string, unlock func(), err error) {
	if dir, err = os.UserCacheDir(); err != nil {
		return "", nil, err
	}
	dir = filepath.Join(dir, "metarelay")
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return "", nil, err
	}
	lock, err := os.OpenFile(filepath.Join(dir, "lock"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return "", nil, err
	}
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return "", nil, errors.Join(err, lock.Close())
	}
	return dir, func() { _ = lock.Close() }, nil
}

func (s source) install(ctx context.Context, cache, name string, say Say) (string, error) {
	if s.conda == nil {
		return "", nil
	}
	prefix := filepath.Join(cache, strings.ReplaceAll(s.conda[0], "=", "-"))
	path, complete := filepath.Join(prefix, "bin", name), filepath.Join(prefix, "complete")
	if exists(complete) {
		return path, nil
	}
	if _, missing := exec.LookPath("micromamba"); missing != nil {
		return "", nil //nolint:nilerr // then it is built
	}
	say("Installing %s from conda-forge into %s", strings.Join(s.conda, " and "), prefix)
	if err := os.RemoveAll(prefix); err != nil {
		return "", err
	}
	if err := Run(ctx, "", nil, "micromamba", append([]string{"create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge"}, s.conda...)...); err != nil {
		return "", err
	}
	return path, os.WriteFile(complete, nil, 0o600)
}

func (s source) build(ctx context.Context, cache, name string, say Say) (string, error) {
	module := filepath.Join(Root(), "test", "tools", s.module)
	pins, err := os.ReadFile(filepath.Join(module, "go.sum"))
	if err != nil {
		return "", err
	}
	stamp := versionStamp(pins)
	path := filepath.Join(cache, fmt.Sprintf("%s-%08x", s.module, crc32.ChecksumIEEE(append(pins, stamp...))), name)
	if exists(path) {
		return path, nil
	}
	say("Building %s from source into %s. On two cores that takes about %s, once", name, filepath.Dir(path), s.takes)
	if err := Run(ctx, module, []string{"CGO_ENABLED=0"}, "go", "build", "-ldflags="+stamp, "-o", path+".new", s.pkg); err != nil {
		return "", err
	}
	return path, os.Rename(path+".new", path)
}

var kubernetesPin = regexp.MustCompile(`(?m)^k8s\.io/kubernetes (v[^/ ]+) `)

// versionStamp returns the linker flags that tell Kubernetes' programs their release, if a
// go.sum pins one. Without them they report a placeholder, which kubectl cannot parse.
func versionStamp(pins []byte) string {
	pin := kubernetesPin.FindSubmatch(pins)
	if pin == nil {
		return ""
	}
	return fmt.Sprintf("-X k8s.io/component-base/version.gitVersion=%[1]s -X k8s.io/client-go/pkg/version.gitVersion=%[1]s", pin[1])
}

// Run runs a command to its end. Its output is part of its error.
func Run(ctx context.Context, dir string, env []string, name string, args ...string) error {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), env...)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s %s: %w\n%s", name, strings.Join(args, " "), err, output)
	}
	return nil
}
