// Command demo runs a real control plane, the cloud and one edge on loopback, and
// shows a change reaching the edge, an outage, and the catch-up after it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/tools"
)

const configMaps = "/api/v1/namespaces/default/configmaps"

func main() {
	once := flag.Bool("once", false, "exit after the show, with 0 only if every change arrived")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, *once)
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "The demo failed:", err)
		os.Exit(1)
	}
}

func say(format string, args ...any) { fmt.Printf("==> "+format+"\n", args...) }

func run(ctx context.Context, once bool) error {
	dir, err := os.MkdirTemp("", "metarelay-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	say("Building metarelay-cloud and metarelay-edge")
	binaries, err := relay.Build(ctx, dir)
	if err != nil {
		return err
	}
	plane, err := controlplane.Start(ctx, dir, say)
	if err != nil {
		return err
	}
	defer plane.Stop()
	say("Starting the cloud")
	cloud := binaries.NewCloud(dir, plane.Kubeconfig)
	if err := cloud.Start(ctx); err != nil {
		return err
	}
	defer cloud.Kill()
	say("Starting the edge node shop-1 with a new join token")
	edge, err := binaries.NewEdge(ctx, dir, cloud, "shop-1")
	if err != nil {
		return err
	}
	defer edge.Close()
	if err := edge.Start(ctx); err != nil {
		return err
	}
	s := &show{cluster: plane.Admin, node: edge.API.As(plane.Admin.Token), edge: edge}
	if err := s.play(ctx); err != nil || once {
		return err
	}
	if err := invite(ctx, plane, s); err != nil {
		return err
	}
	<-ctx.Done()
	say("Stopping everything")
	return nil
}

type show struct {
	cluster, node api.Client
	edge          *relay.Edge
	watch         *api.Watch
}

func (s *show) play(ctx context.Context) (err error) {
	say("Watching ConfigMaps on the edge")
	if s.watch, err = s.node.Watch(ctx, configMaps); err != nil {
		return err
	}
	defer s.watch.Stop()
	for _, step := range []func(context.Context) error{s.online, s.offline, s.catchUp} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (s *show) online(ctx context.Context) error {
	say("Creating the ConfigMaps prices and offer in the cluster")
	if err := errors.Join(
		s.cluster.Do(ctx, http.MethodPost, configMaps, `{"metadata":{"name":"prices"},"data":{"coffee":"3.00"}}`).Err(),
		s.cluster.Do(ctx, http.MethodPost, configMaps, `{"metadata":{"name":"offer"},"data":{"coffee":"2.50"}}`).Err(),
	); err != nil {
		return err
	}
	return errors.Join(s.expect(ctx, "ADDED", "prices"), s.expect(ctx, "ADDED", "offer"))
}

func (s *show) offline(ctx context.Context) error {
	say("Cutting the link, then changing prices and deleting offer in the cluster")
	s.edge.Link.Cut()
	if err := errors.Join(
		await(ctx, "the edge to notice", func() bool { return !s.edge.Online(ctx) }),
		s.cluster.Do(ctx, http.MethodPatch, configMaps+"/prices", `{"data":{"coffee":"3.20"}}`).Err(),
		s.cluster.Do(ctx, http.MethodDelete, configMaps+"/offer", "").Err(),
	); err != nil {
		return err
	}
	answer := s.node.Get(ctx, configMaps+"/prices")
	if !answer.OK() {
		return answer.Err()
	}
	fmt.Printf("    the edge still answers:  prices %s\n    Warning: %s\n", answer.Get("data").Raw, answer.Header.Get("Warning"))
	return nil
}

func (s *show) catchUp(ctx context.Context) error {
	say("Mending the link; the same watch catches up")
	s.edge.Link.Mend()
	return errors.Join(s.expect(ctx, "MODIFIED", "prices"), s.expect(ctx, "DELETED", "offer"))
}

func (s *show) expect(ctx context.Context, kind, name string) error {
	return await(ctx, kind+" "+name, func() bool {
		events := s.watch.Changes()
		i := slices.IndexFunc(events, func(e api.Event) bool { return e.Type == kind && e.Name == name })
		if i >= 0 {
			fmt.Printf("    the edge's watcher got:  %-8s %-6s %s\n", kind, name, events[i].Get("data").Raw)
		}
		return i >= 0
	})
}

func await(ctx context.Context, what string, met func() bool) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	for !met() {
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w", what, ctx.Err())
		case <-time.After(10 * time.Millisecond):
		}
	}
	return nil
}

func invite(ctx context.Context, plane *controlplane.Plane, s *show) error {
	kubectl, err := tools.Find(ctx, "kubectl", say)
	if err != nil {
		return err
	}
	kubeconfig := filepath.Join(plane.Dir, "edge.kubeconfig")
	if err := s.node.WriteKubeconfig(kubeconfig, filepath.Join(s.edge.DataDir, "self-signed.crt")); err != nil {
		return err
	}
	fmt.Printf(`
Try it. In one terminal, watch on the edge:

    %[1]s --kubeconfig %[2]s get configmaps --watch

In another, change the cluster:

    %[1]s --kubeconfig %[3]s create configmap hello --from-literal=from=cloud

And see what the edge holds:

    %[5]s status --admin-listen %[6]s

The logs are in %[4]s. Ctrl-C stops everything and removes that.
`, kubectl, kubeconfig, plane.Kubeconfig, plane.Dir, s.edge.Path, strings.TrimPrefix(s.edge.Admin.URL, "http://"))
	return nil
}
