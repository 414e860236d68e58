package overlay

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/pods"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/internal/record"
)

// cluster is the source below, with all its history. An event's version is its number.
type cluster struct {
	mu     sync.Mutex
	events []source.Event
	more   chan struct{}
}

func (c *cluster) since(version uint64) ([]source.Event, <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.events[version:], c.more
}

func (c *cluster) add(kind watch.EventType, name string, endpoints ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	version := uint64(len(c.events) + 1)
	c.events = append(c.events, source.Event{Type: kind, Version: version, Item: source.ItemOf(sliceOf(version, name, webPort, endpoints...))})
	close(c.more)
	c.more = make(chan struct{})
}

func (*cluster) Get(context.Context, *source.Read) (*source.Answer, error) {
	return nil, errors.ErrUnsupported
}

func (c *cluster) List(_ context.Context, read *source.Read) (*source.Answer, error) {
	events, _ := c.since(0)
	if read.Exact {
		events = events[:read.Version]
	}
	state := map[string]source.Item{}
	for _, e := range events {
		key, _ := e.Item.Identify()
		if state[key] = e.Item; e.Type == watch.Deleted {
			delete(state, key)
		}
	}
	return &source.Answer{Objects: &source.Objects{Version: uint64(len(events)), All: func(yield func(source.Item, error) bool) {
		for _, item := range state {
			if !yield(item, nil) {
				return
			}
		}
	}}}, nil
}

func (c *cluster) Watch(_ context.Context, read *source.Read) (*source.Answer, error) {
	return &source.Answer{Events: func(ctx context.Context, to source.Sink) error {
		for at := read.Version; ctx.Err() == nil; {
			events, more := c.since(at)
			for _, e := range events {
				at = e.Version
				if err := to.Send(e); err != nil {
					return err
				}
			}
			if err := to.Flush(); err != nil {
				return err
			}
			select {
			case <-more:
			case <-ctx.Done():
			}
		}
		return nil
	}}, nil
}

// informer does as client-go's: it drops an update of the same version, and resumes from the last that it has seen.
type informer struct {
	objects map[string][]byte
	version uint64
	// patience is how many more events it takes before its connection breaks.
	patience int
}

var errBroken = errors.New("the connection broke")

func (i *informer) put(item source.Item) {
	object, _ := item.JSON() // it is at hand
	key, version := item.Identify()
	if _, had := record.Identify(i.objects[key]); had != version {
		i.objects[key] = object
	}
}

func (i *informer) Flush() error { return nil }

func (i *informer) Send(e source.Event) error {
	if i.patience--; i.patience < 0 {
		return errBroken
	}
	key, version := e.Item.Identify()
	switch i.version = version; e.Type {
	case watch.Bookmark:
		i.version = e.Version
	case watch.Deleted:
		delete(i.objects, key)
	default:
		i.put(e.Item)
	}
	return nil
}

func (i *informer) list(t *testing.T, l *layer) {
	answer, err := l.List(t.Context(), &source.Read{Version: i.version})
	if err != nil {
		t.Fatal(err)
	}
	present := map[string]bool{}
	for item := range answer.Objects.All {
		key, _ := item.Identify()
		present[key] = true
		i.put(item)
	}
	maps.DeleteFunc(i.objects, func(key string, _ []byte) bool { return !present[key] })
	i.version = answer.Objects.Version
}

// watch returns what ends the watch, and tells how it has ended.
func (i *informer) watch(t *testing.T, l *layer) (end func() error) {
	ctx, stop := context.WithCancel(t.Context())
	answer, err := l.Watch(ctx, &source.Read{Scope: nodetest.Scope(""), Version: i.version, Bookmarks: true})
	if err != nil {
		t.Fatal(err)
	}
	ended := make(chan error, 1)
	go func() { ended <- answer.Events(ctx, i) }()
	return func() error {
		synctest.Wait()
		stop()
		return <-ended
	}
}

func (i *informer) content() (all []string) {
	for key, object := range i.objects {
		all = append(all, key+gjson.GetBytes(object, "endpoints|@ugly").Raw)
	}
	slices.Sort(all)
	return all
}

func TestInformerEndsUpWithThePresentWhateverHappensBetweenItsWatches(t *testing.T) {
	var resumed, relisted int
	for seed := range uint64(100) {
		bubble.Test(t, func(t *testing.T) {
			random, below := rand.New(rand.NewPCG(seed, 0)), &cluster{more: make(chan struct{})}
			l := &layer{below: below, rule: rule{apply: here.correctSlice, subject: serviceOfSlice, stamp: (*facts).stampOfService}, history: newHistory(), versions: newVersions()}
			address := func() string { return fmt.Sprint("10.0.0.", random.IntN(3)) }
			change := func() {
				for range random.IntN(4) {
					if random.IntN(2) == 0 {
						l.history.add(factsOf(selects, localPod("a", address(), func(p *pods.Pod) { p.Ready = random.IntN(4) > 0 })))
					} else {
						below.add([]watch.EventType{watch.Modified, watch.Modified, watch.Deleted}[random.IntN(3)], fmt.Sprint(random.IntN(3)), endpointOn("shop", "a", address(), true))
					}
				}
			}
			l.history.add(factsOf(selects))
			below.add(watch.Added, "0")
			client := &informer{objects: map[string][]byte{}}
			client.list(t, l)
			for range 20 {
				change()
				client.patience = []int{random.IntN(4), 1000}[random.IntN(2)]
				end := client.watch(t, l)
				change()
				err := end()
				if errors.Is(err, errBroken) {
					continue
				}
				resumed++
				if errors.Is(err, snapshot.ErrExpired) {
					relisted++
					client.list(t, l)
				}
				fresh := &informer{objects: map[string][]byte{}}
				fresh.list(t, l)
				if !slices.Equal(client.content(), fresh.content()) {
					t.Fatalf("seed %d: the informer has\n%s\nand a list\n%s", seed, client.content(), fresh.content())
				}
			}
		})
	}
	if relisted == 0 || relisted > resumed/2 {
		t.Errorf("%d of %d watches ended with 410", relisted, resumed)
	}
}
