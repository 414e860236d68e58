// Package relay builds and runs the project's two programs.
package relay

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// Binaries are the programs' paths.
type Binaries struct{ Cloud, Edge string }

// BuildFlags begin a `go build` that has the race detector if this program has it, and so shares its compiled packages.
func BuildFlags() []string {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		// As in the Makefile, SQLite is left out.
		return []string{"build", "-ldflags=-w", "-race", "-gcflags=modernc.org/sqlite/lib=-race=false", "-gcflags=modernc.org/libc/...=-race=false"}
	}
	return []string{"build", "-ldflags=-w"}
}

// Build builds the programs into dir.
// METARELAY_CLOUD and METARELAY_EDGE name other builds to use instead.
func Build(ctx context.Context, dir string) (Binaries, error) {
	return build(ctx, dir, nil, BuildFlags())
}

// BuildPlain is Build as for a release, without the race detector.
func BuildPlain(ctx context.Context, dir string) (Binaries, error) {
	return build(ctx, dir, []string{"CGO_ENABLED=0"}, []string{"build", "-ldflags=-w"})
}

func build(ctx context.Context, dir string, env, args []string) (Binaries, error) {
	b := Binaries{os.Getenv("METARELAY_CLOUD"), os.Getenv("METARELAY_EDGE")}
	args = append(args, "-o", dir+"/")
	if b.Cloud != "" && b.Edge != "" {
		return b, nil
	}
	if b.Cloud == "" {
		b.Cloud, args = filepath.Join(dir, "metarelay-cloud"), append(args, "./cloud/cmd/metarelay-cloud")
	}
	if b.Edge == "" {
		b.Edge, args = filepath.Join(dir, "metarelay-edge"), append(args, "./edge/cmd/metarelay-edge")
	}
	return b, tools.Run(ctx, tools.Root(), env, "go", args...)
}

// raceOptions spare each clean exit the detector's default sleep.
const raceOptions = "GORACE=atexit_sleep_ms=0"

// Run runs a program to its end, and returns what it prints. Its complaints are part of the error.
func Run(ctx context.Context, path string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, path, args...)
	var problems strings.Builder
	cmd.Stderr, cmd.Env = &problems, append(os.Environ(), raceOptions)
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", args, err, &problems)
	}
	return string(output), nil
}

// Cloud is a metarelay-cloud.
type Cloud struct {
	*process.Process
	Address string
	Admin   api.Client
	// Shared are the flags that its subcommands need too.
	Shared []string
}

// NewCloud returns a cloud that has not been started.
func (b Binaries) NewCloud(dir, kubeconfig string, flags ...string) *Cloud {
	admin := process.FreeAddress()
	c := &Cloud{Address: process.FreeAddress(), Admin: api.New("http://"+admin, ""), Shared: []string{"--kubeconfig=" + kubeconfig}}
	for _, flag := range flags {
		if strings.HasPrefix(flag, "--system-namespace=") {
			c.Shared = append(c.Shared, flag)
		}
	}
	c.Process = &process.Process{
		Path: b.Cloud, Log: filepath.Join(dir, "cloud-"+c.Address+".log"), Env: []string{raceOptions},
		Args:  append([]string{"--kubeconfig=" + kubeconfig, "--listen=" + c.Address, "--admin-listen=" + admin}, flags...),
		Ready: func(ctx context.Context) error { return c.Admin.Get(ctx, "/readyz").Err() },
	}
	return c
}

// Command runs a subcommand, such as `token create`, and returns what it prints.
func (c *Cloud) Command(ctx context.Context, args ...string) (string, error) {
	return Run(ctx, c.Path, slices.Concat(args[:2], c.Shared, args[2:])...)
}

// Edge is a metarelay-edge, behind a link of its own.
type Edge struct {
	*process.Process
	Name, DataDir string
	Link          *faultlink.Link
	// API has no token. Plain acts as the node.
	API, Plain, Admin api.Client
}

// NewEdge returns an edge that has not been started. It joins with a token of the cloud's, unless a flag gives one.
func (b Binaries) NewEdge(ctx context.Context, dir string, cloud *Cloud, name string, flags ...string) (*Edge, error) {
	link, err := faultlink.Start(cloud.Address)
	if err != nil {
		return nil, err
	}
	e, err := b.NewEdgeDialing(ctx, dir, cloud, link.Address, name, flags...)
	if err != nil {
		link.Close()
		return nil, err
	}
	e.Link = link
	return e, nil
}

// NewEdgeDialing is NewEdge for an edge that has a network between it and the cloud's address, and so no Link.
func (b Binaries) NewEdgeDialing(ctx context.Context, dir string, cloud *Cloud, address, name string, flags ...string) (*Edge, error) {
	if !slices.ContainsFunc(flags, func(flag string) bool { return strings.HasPrefix(flag, "--token") }) {
		token, err := cloud.Command(ctx, "token", "create", "--node="+name)
		if err != nil {
			return nil, err
		}
		flags = append(slices.Clone(flags), "--token="+token)
	}
	secure, plain, admin := process.FreeAddress(), process.FreeAddress(), process.FreeAddress()
	e := &Edge{
		Name: name, DataDir: filepath.Join(dir, name),
		API: api.New("https://"+secure, ""), Plain: api.New("http://"+plain, ""), Admin: api.New("http://"+admin, ""),
	}
	e.Process = &process.Process{
		Path: b.Edge, Log: filepath.Join(dir, name+".log"), Env: []string{raceOptions},
		Args: append([]string{
			"--cloud=" + address, "--node-name=" + name, "--data-dir=" + e.DataDir,
			"--listen=" + secure, "--insecure-listen=" + plain, "--admin-listen=" + admin,
		}, flags...),
		Ready: func(ctx context.Context) error { return e.Admin.Get(ctx, "/readyz").Err() },
	}
	return e, nil
}

// Online says whether the edge has a link that answers.
func (e *Edge) Online(ctx context.Context) bool {
	return e.Admin.Metric(ctx, "metarelay_edge_link_up") == 1
}

// Close kills the edge and its link.
func (e *Edge) Close() {
	e.Kill()
	if e.Link != nil {
		e.Link.Close()
	}
}
