// Package controllers is the registry of the cloud's named jobs, which --controllers switches.
package controllers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/cloud/internal/leader"
	"github.com/metarelay/metarelay/internal/post"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Job blocks until its context ends, or returns earlier when it has nothing more to do. Its error stops the relay.
type Job func(context.Context) error

// Controller is what one name stands for. Every part is optional.
type Controller struct {
	// Run runs on every replica, and Lead on the leader.
	Run, Lead Job
	// Handle gets the messages that nodes send to the name.
	Handle post.Handler
}

// Registry holds the controllers that are switched on.
type Registry struct {
	// on has a nil entry for a controller that is on and has not been added.
	on map[string]*Controller
}

// New reads switches as kube-controller-manager does: * for all, NAME for one, -NAME for all but one.
func New(names, switches []string) (*Registry, error) {
	var errs []error
	for i, name := range names {
		if errs = append(errs, protocol.CheckModuleName(name)); slices.Contains(names[:i], name) {
			errs = append(errs, fmt.Errorf("two controllers are named %q", name))
		}
	}
	said := map[string]bool{}
	for _, word := range switches {
		word = strings.TrimSpace(word)
		if said[word] = true; word != "*" && !slices.Contains(names, strings.TrimPrefix(word, "-")) {
			errs = append(errs, fmt.Errorf("--controllers: %q is none of *, %s, with or without a minus", word, strings.Join(names, ", ")))
		}
	}
	r := &Registry{on: map[string]*Controller{}}
	for _, name := range names {
		if (said["*"] || said[name]) && !said["-"+name] {
			r.on[name] = nil
		}
	}
	if err := errors.Join(errs...); err != nil || len(r.on) > 0 {
		return r, err
	}
	return r, errors.New("--controllers switches nothing on: write *,-NAME for all but one")
}

// Off returns the refusal for a request that needs a controller which is switched off, or nil.
func (r *Registry) Off(name string) error {
	if _, on := r.on[name]; on {
		return nil
	}
	return protocol.CloudForbidden.Because(fmt.Sprintf("metarelay-cloud has %q switched off in its --controllers", name))
}

// Add gives a name its work, if it is switched on.
func (r *Registry) Add(name string, office *post.Office, c Controller) {
	if r.Off(name) != nil {
		return
	}
	if r.on[name] = &c; c.Handle != nil {
		office.Handle(name, c.Handle)
	}
}

// Run runs the controllers until ctx ends. It stands for election only if one of them needs a leader.
func (r *Registry) Run(ctx context.Context, election leader.Election, metrics prometheus.Registerer) error {
	leading := promauto.With(metrics).NewGauge(prometheus.GaugeOpts{Name: "metarelay_cloud_leader", Help: "1 while this replica runs the jobs that must run once."})
	everywhere, once := map[string]Job{}, map[string]Job{}
	for name, c := range r.on {
		if c != nil && c.Run != nil {
			everywhere[name] = c.Run
		}
		if c != nil && c.Lead != nil {
			once[name] = c.Lead
		}
	}
	both, ctx := errgroup.WithContext(ctx)
	both.Go(func() error { return runAll(ctx, everywhere) })
	if len(once) > 0 {
		both.Go(func() error {
			return election.Run(ctx, func(term context.Context) error {
				leading.Set(1)
				defer leading.Set(0)
				return runAll(term, once)
			})
		})
	}
	return both.Wait()
}

func runAll(ctx context.Context, jobs map[string]Job) error {
	all, ctx := errgroup.WithContext(ctx)
	for name, job := range jobs {
		all.Go(func() error {
			if err := job(ctx); err != nil && ctx.Err() == nil {
				return fmt.Errorf("controller %s: %w", name, err)
			}
			return nil
		})
	}
	<-ctx.Done()
	return all.Wait()
}
