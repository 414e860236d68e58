package rights

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/reach"
)

// authorizer stands for the apiserver.
type authorizer struct {
	mu      sync.Mutex
	denied  []string
	failure error
	reviews int
}

func (a *authorizer) set(failure error, denied ...string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.failure, a.denied = failure, denied
}

func (a *authorizer) ask(_ context.Context, wanted []Right) ([]Right, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.reviews += len(wanted)
	return slices.DeleteFunc(slices.Clone(wanted), func(r Right) bool { return !slices.Contains(a.denied, r.String()) }), a.failure
}

func (a *authorizer) count() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.reviews
}

func startMonitor(t *testing.T, a *authorizer, namespaces ...string) *Monitor {
	limits, limitsErr := reach.Parse(namespaces, nil, nil)
	all, allErr := controllers.New(controllers.Own(), []string{"*"})
	if err := errors.Join(limitsErr, allErr); err != nil {
		t.Fatal(err)
	}
	m := &Monitor{needs: Settings{SystemNamespace: "own", ServingSigner: "a/b", Limits: limits, Controllers: all}.Needs(), ask: a.ask}
	if m.Essential() == nil {
		t.Error("the cloud is ready before it has asked")
	}
	go func() { _ = m.Run(t.Context()) }()
	synctest.Wait()
	return m
}

func expectNamed(t *testing.T, err error, right string) {
	t.Helper()
	if right == "" && err != nil || right != "" && !strings.Contains(fmt.Sprint(err), "may not "+right+", so") {
		t.Errorf("got %v, want %q", err, right)
	}
}

func TestMonitorFollowsRightsAndKeepsItsAnswerWhileTheApiserverCannotSay(t *testing.T) {
	const reviews, leases = "create tokenreviews.authentication.k8s.io", "patch leases.coordination.k8s.io in own"
	synctest.Test(t, func(t *testing.T) {
		a := &authorizer{denied: []string{leases}}
		m := startMonitor(t, a)
		expectNamed(t, m.Essential(), "")
		expectNamed(t, m.Others(), leases)

		a.set(nil, reviews)
		time.Sleep(lookEvery + time.Second)
		expectNamed(t, m.Essential(), reviews)
		time.Sleep(40 * time.Second)
		expectNamed(t, m.Others(), "")

		a.set(errors.New("down"))
		time.Sleep(time.Hour)
		expectNamed(t, m.Essential(), reviews)
	})
}

func TestApiserverThatCannotSayAtTheStartHoldsNoCloudBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		expectNamed(t, startMonitor(t, &authorizer{failure: errors.New("sick")}).Essential(), "")
	})
}

func TestManyNamespacesCostNoMoreReviewsASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var namespaces []string
		for i := range 200 {
			namespaces = append(namespaces, fmt.Sprint("n", i))
		}
		a := &authorizer{}
		startMonitor(t, a, namespaces...)
		first := a.count()
		time.Sleep(10*time.Hour + time.Second)
		synctest.Wait()
		if rate := float64(a.count()-first) / 36000; rate < 1 || rate > 2.6 {
			t.Errorf("%.1f reviews a second", rate)
		}
	})
}
