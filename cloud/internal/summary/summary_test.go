package summary

import (
	"context"
	"errors"
	"maps"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/internal/bubble"
)

// source serves one Node a page. Each Node's summary is its provider's ID.
type source struct {
	mu     sync.Mutex
	nodes  []corev1.Node
	down   bool
	lists  int
	events *watch.RaceFreeFakeWatcher
}

func node(name, fact string) corev1.Node {
	return corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.NodeSpec{ProviderID: fact}}
}

func (s *source) List(_ context.Context, options metav1.ListOptions) (*corev1.NodeList, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	at, _ := strconv.Atoi(options.Continue) // the first page has none
	if at == 0 {
		s.lists++
	}
	if s.down {
		return nil, errors.New("down")
	}
	page := &corev1.NodeList{Items: s.nodes[at : at+1]}
	if at+1 < len(s.nodes) {
		page.Continue = strconv.Itoa(at + 1)
	}
	return page, nil
}

func (s *source) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events = watch.NewRaceFreeFake()
	return s.events, nil
}

// step lets the cache settle, changes the source, and lets it settle again.
func (s *source) step(change func()) {
	synctest.Wait()
	s.mu.Lock()
	change()
	s.mu.Unlock()
	time.Sleep(time.Minute)
	synctest.Wait()
}

func raised(s *Signal) bool {
	select {
	case <-s.raised:
		return true
	default:
		return false
	}
}

func TestCacheFollowsFactsThroughAnOutageForAsLongAsAnybodyWantsThem(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		from := &source{nodes: []corev1.Node{node("a", "1"), node("b", "1")}}
		c := New(from, func(n *corev1.Node) string { return n.Spec.ProviderID })
		first, second := NewSignal(), NewSignal()
		expect := func(step string, wantRaised bool, want map[Key]string) {
			t.Helper()
			if got, told := maps.Collect(c.All()), raised(second); !maps.Equal(got, want) || told != wantRaised {
				t.Fatalf("%s: the cache has %v, and the signal is raised: %v", step, got, told)
			}
		}
		a, b := Key{Name: "a"}, Key{Name: "b"}
		leaveFirst, leaveSecond := c.Follow(first), c.Follow(second)
		from.step(func() {})
		raised(second)
		expect("the list", false, map[Key]string{a: "1", b: "1"})
		from.step(func() { from.events.Modify(new(node("a", "1"))) })
		expect("a change of no fact", false, map[Key]string{a: "1", b: "1"})
		leaveFirst()
		from.step(func() {
			from.events.Modify(new(node("a", "2")))
			from.events.Delete(new(node("b", "1")))
		})
		expect("events", true, map[Key]string{a: "2"})
		if from.lists != 1 {
			t.Errorf("two followers made %d lists", from.lists)
		}

		from.step(func() {
			from.down, from.nodes = true, []corev1.Node{node("b", "3")}
			from.events.Stop()
		})
		expect("the outage", false, map[Key]string{a: "2"})
		from.step(func() {
			if from.lists > 10 {
				t.Errorf("a minute's outage cost %d lists", from.lists)
			}
			from.down = false
		})
		expect("its end", true, map[Key]string{b: "3"})

		leaveSecond()
		if c.Synced() || !from.events.IsStopped() {
			t.Error("the cache outlives its followers")
		}
	})
}
