//go:build core

package core

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	// An answer that is further behind must say so, and may understate that by no more than the other.
	warnAfter, mayUnderstate = 30 * time.Second, 10 * time.Second
	// observeFor is long enough for both to be broken.
	observeFor = 45 * time.Second
)

// lagging is a node that is kept from hearing of a change to the ConfigMap "changed".
type lagging struct {
	s       *site.Site
	edge    *relay.Edge
	changed time.Time
}

// lag lets a node watch the ConfigMaps, then hinders it, and then makes the change.
func lag(s *site.Site, edge *relay.Edge, hinder func()) lagging {
	s.T.Helper()
	s.ConfigMap("changed")
	follow(s, edge.API, s.Path("configmaps"))
	hinder()
	s.SetValue("changed", "second")
	return lagging{s, edge, time.Now()}
}

// expectTrueAge reads a list and the object. It says whether the list lacks the change.
func (l lagging) expectTrueAge() (stale bool) {
	s := l.s
	s.T.Helper()
	for _, uri := range []string{s.Path("configmaps/changed"), s.Path("configmaps")} {
		behind := time.Since(l.changed)
		answer := s.Get(l.edge.API, uri)
		stale = !strings.Contains(string(answer.Body), `"value":"second"`)
		age, warned := statedAge(s, answer)
		if stale && !warned && behind > warnAfter {
			s.T.Fatalf("%s is %s behind, and has no Warning", uri, behind.Round(time.Second))
		}
		if stale && warned && age < behind-mayUnderstate {
			s.T.Fatalf("%s is %s behind, and is said to be %s old", uri, behind.Round(time.Second), age)
		}
	}
	return stale
}

// expectTrueAgeThroughout reads while the node lags, when its link is cut then, and after a crash.
func (l lagging) expectTrueAgeThroughout() {
	s := l.s
	s.T.Helper()
	for range time.Tick(3 * time.Second) {
		l.expectTrueAge()
		if time.Since(l.changed) > observeFor {
			break
		}
	}
	if l.expectTrueAge() {
		expectOneAge(s, l.edge, s.Path("configmaps"))
	}
	s.Cut(l.edge)
	l.expectTrueAge()
	s.Crash(l.edge.Process)
	l.expectTrueAge()
}

func (l lagging) awaitCurrent() {
	s := l.s
	s.T.Helper()
	s.Mend(l.edge)
	s.AwaitSame(l.edge.API, s.Path("configmaps"))
	s.Until("the Warning to go", func() bool { return s.Get(l.edge.API, s.Path("configmaps/changed")).Header.Get("Warning") == "" })
}

func TestAnswerBehindABacklogHasItsTrueAge(t *testing.T) {
	s, edge := newRelay(t)
	l := lag(s, edge, func() {
		edge.Link.Set(slowLink)
		s.Bulk("configmaps", "backlog", 60, 100_000)
	})
	l.expectTrueAgeThroughout()
	l.awaitCurrent()
}

func TestAnswerHasItsTrueAgeWhenTheCloudsPathIsSilent(t *testing.T) {
	s := newSite(t)
	apiserver, path := s.ClusterBehindLink()
	edge := s.Edge(s.CloudAs(s.Kubeconfig("cloud", apiserver), "--namespaces="+s.Namespace), "edge")
	l := lag(s, edge, func() { path.Set(faultlink.Conditions{Silent: true}) })
	l.expectTrueAgeThroughout()
	path.Drop()
	path.Mend()
	l.awaitCurrent()
}

func TestAnswerHasItsTrueAgeWhenOnlyTheCloudsWatchesAreFrozen(t *testing.T) {
	s := newSite(t)
	g := newGateway(s)
	edge := s.Edge(s.CloudAs(g.kubeconfig(s, s.Cluster.Token), "--namespaces="+s.Namespace), "edge")
	l := lag(s, edge, func() { g.delayWatches(time.Hour) })
	l.expectTrueAgeThroughout()
	g.delayWatches(0)
	l.awaitCurrent()
}

func TestAnswerHasItsTrueAgeAfterTheEdgeWasFrozen(t *testing.T) {
	s, edge := newRelay(t)
	l := lag(s, edge, func() {
		edge.Signal(syscall.SIGSTOP)
		// A heartbeat comes to wait in its socket.
		time.Sleep(13 * time.Second)
		edge.Link.Cut()
	})
	// A longer freeze would end the link by its silence alone.
	time.Sleep(mayUnderstate + 2*time.Second)
	edge.Signal(syscall.SIGCONT)
	s.Until("the edge to find its link gone", func() bool { return !edge.Online(t.Context()) })
	if !l.expectTrueAge() {
		t.Error("the change has arrived without a link")
	}
}

func TestQuietViewIsNotCalledStale(t *testing.T) {
	s, edge := newRelay(t)
	s.ConfigMap("a")
	follow(s, edge.API, s.Path("configmaps"))
	for began := time.Now(); time.Since(began) < observeFor; time.Sleep(time.Second) {
		if age, warned := statedAge(s, s.Get(edge.API, s.Path("configmaps"))); warned {
			t.Fatalf("after %s without a change, the answer is said to be %s old", time.Since(began), age)
		}
	}
}
