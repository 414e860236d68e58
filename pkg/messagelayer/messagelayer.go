// Package messagelayer is all of metarelay's use of beehive. It gives modules
// typed inboxes, and the orderly start and stop that beehive itself lacks.
//
// Only beehive's Send and Receive are used: its other ways to send reorder or
// lose messages. Send blocks on a full inbox, so a handler must never wait for
// anything slow, and never send to a module that may be sending to it.
package messagelayer

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/kubeedge/beehive/pkg/common"
	"github.com/kubeedge/beehive/pkg/core"
	beehive "github.com/kubeedge/beehive/pkg/core/context"
	"github.com/kubeedge/beehive/pkg/core/model"
	"k8s.io/klog/v2"
)

// Layer is a set of modules that start together and stop together: when beehive
// is cancelled, or when one of them fails.
type Layer struct {
	// Fixed once the layer is registered.
	name    string
	modules []*module
	ctx     context.Context
	cancel  context.CancelFunc
	done    chan struct{}

	starting, running, receiving sync.WaitGroup
	started, awaited             atomic.Bool

	failure sync.Once
	err     error
}

// New returns an empty layer. Its name prefixes its modules' names, which must
// be unique in the process.
func New(name string) *Layer {
	ctx, cancel := context.WithCancel(beehive.GetContext())
	return &Layer{name: name, ctx: ctx, cancel: cancel, done: make(chan struct{})}
}

// Inbox is the address of a module that receives messages of type T.
type Inbox[T any] struct {
	layer *Layer
	name  string
}

// NewInbox names a module. Serve must follow before the layer starts.
func NewInbox[T any](l *Layer, module string) *Inbox[T] {
	return &Inbox[T]{layer: l, name: l.name + "-" + module}
}

// Send queues a message, which travels by reference and must not change
// afterwards. A layer that is stopping drops it.
func (in *Inbox[T]) Send(message T) {
	if in.layer.ctx.Err() == nil {
		beehive.Send(in.name, model.Message{Content: message})
	}
}

// Serve makes the module. handle gets its messages, one at a time and in order.
// run is the rest of its work: it blocks until its context ends or it fails.
func (in *Inbox[T]) Serve(handle func(T), run func(context.Context) error) {
	l := in.layer
	l.starting.Add(1)
	l.running.Add(1)
	l.receiving.Add(1)
	l.modules = append(l.modules, &module{layer: l, name: in.name, run: run, receive: func() {
		for {
			// An error, an empty message (after Cleanup) and the layer's own
			// empty message all mean that the inbox is closed.
			message, err := beehive.Receive(in.name)
			if err != nil || message.Content == nil {
				return
			}
			if content, ok := message.Content.(T); ok {
				handle(content)
			}
		}
	}})
}

// Register hands the modules to beehive, whose host starts them.
func (l *Layer) Register() error {
	for _, m := range l.modules {
		if core.GetModules()[m.name] != nil {
			return fmt.Errorf("a beehive module named %s is already registered", m.name)
		}
	}
	for _, m := range l.modules {
		core.Register(m)
	}
	go l.supervise()
	return nil
}

// Start starts the modules of a layer that is not registered, and stops them when
// ctx ends. Unlike beehive's own start and stop, it can be used many times in a process.
func (l *Layer) Start(ctx context.Context) {
	initBus()
	for _, m := range l.modules {
		beehive.AddModule(&common.ModuleInfo{ModuleName: m.name, ModuleType: common.MsgCtxTypeChannel})
		go m.Start()
	}
	context.AfterFunc(ctx, l.cancel)
	go l.supervise()
}

var initBus = sync.OnceFunc(func() { beehive.InitContext([]string{common.MsgCtxTypeChannel}) })

// Wait blocks until all modules have stopped, and returns the first failure.
func (l *Layer) Wait() error {
	l.awaited.Store(true)
	<-l.done
	return l.err
}

// Stop stops the modules, and leaves beehive and its other modules running. It is Wait if they have started.
func (l *Layer) Stop() error {
	l.cancel()
	if !l.started.Load() {
		return nil
	}
	return l.Wait()
}

// supervise keeps the inboxes draining until every sender has stopped.
func (l *Layer) supervise() {
	l.running.Wait()
	for _, m := range l.modules {
		beehive.Send(m.name, model.Message{})
	}
	l.receiving.Wait()
	close(l.done)
}

// Host is the beehive host of a program that has registered its modules. It
// starts them, cancels beehive when ctx ends, and returns what wait returns.
func Host(ctx context.Context, wait func() error) error {
	core.StartModules()
	defer context.AfterFunc(ctx, beehive.Cancel)()
	return wait()
}

// module implements core.Module.
type module struct {
	layer   *Layer
	name    string
	run     func(context.Context) error
	receive func()
}

func (m *module) Name() string                             { return m.name }
func (m *module) Group() string                            { return m.layer.name }
func (m *module) Enable() bool                             { return true }
func (m *module) RestartPolicy() *core.ModuleRestartPolicy { return nil }

func (m *module) Start() {
	l := m.layer
	// Beehive starts a module before its siblings have inboxes.
	l.starting.Done()
	l.starting.Wait()
	l.started.Store(true)
	go func() {
		defer l.receiving.Done()
		m.receive()
	}()
	defer l.running.Done()
	defer l.cancel()
	if err := m.run(l.ctx); err != nil {
		l.failure.Do(func() { l.fail(m.name, err) })
	}
}

// fail logs what no caller of Wait will be told, since beehive says nothing of a module that ends.
func (l *Layer) fail(module string, err error) {
	l.err = err
	if !l.awaited.Load() {
		klog.ErrorS(err, "A module has failed, and stops the relay", "module", module)
	}
}
