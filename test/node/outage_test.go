//go:build linux && node

package node

import (
	"crypto/rand"
	"fmt"
	"maps"
	mathrand "math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/metarelay/metarelay/test/internal/realnode/probe"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	// promisedBoot is the most time from the power's return until every pod is back.
	promisedBoot = time.Minute
	// aftermath is how long calls are still watched once the cluster has caught up.
	aftermath = 5 * time.Second
)

// outage is a cut of the link, then of the power, and a rejoin after the time of eviction. Each wait follows the step before.
type outage struct {
	rollout                               bool
	untilCut, untilPowerCut, untilMending time.Duration
}

// randomOutage's cuts fall within the time that a rollout takes, and that an edge needs to notice a silent link.
func randomOutage(random *mathrand.Rand, rollout bool) outage {
	within := func(most time.Duration) time.Duration {
		return time.Duration(random.Int64N(int64(most))).Round(time.Millisecond)
	}
	return outage{rollout, within(6 * time.Second), within(15 * time.Second), within(10 * time.Second)}
}

func (o outage) test(s shop) {
	s.T.Logf("rollout: %t; the link is cut after %s, and the power %s later", o.rollout, o.untilCut, o.untilPowerCut)
	staying := s.pods("")
	if o.rollout {
		staying = s.pods("app!=" + web)
		s.Patch(s.deploymentPath(web), `{"spec":{"template":{"metadata":{"annotations":{"revision":%q}}}}}`, rand.Text())
	}
	time.Sleep(o.untilCut)
	s.cut()
	if o.rollout {
		status := s.Get(s.Cluster.Cluster, s.deploymentPath(web)).Get("status")
		s.T.Logf("%d of %d pods are new, and %d available", status.Get("updatedReplicas").Int(), status.Get("replicas").Int(), status.Get("availableReplicas").Int())
	}
	time.Sleep(o.untilPowerCut)
	booted := s.cyclePower()
	ran := s.podsThatRan(booted)

	back := s.awaitBack(ran, booted)
	s.expectVolumes(s.nameOf(till))
	write := probe.Request{Method: http.MethodPost, Path: s.Path("configmaps"), Body: `{"metadata":{"generateName":"sale-"}}`}
	s.expectCode(s.nameOf(clerk), write, http.StatusServiceUnavailable)
	s.awaitEvictionTime()
	time.Sleep(o.untilMending)

	mended := time.Now()
	s.mend()
	s.awaitRejoin()
	rejoined := time.Now()
	for _, app := range []string{clerk, till} {
		s.expectCode(s.nameOf(app), write, http.StatusCreated)
	}
	time.Sleep(aftermath)
	calls := s.expectNoFailure(s.nameOf(till), back)
	s.expectOwnShopAnswered(calls)
	s.expectNoFailure(s.nameOf(clerk), back)
	s.expectNoStart(back, names(ran)...)
	s.expectStayed(staying)
	s.expectStayed(slices.DeleteFunc(ran, func(pod corev1.Pod) bool { return o.rollout && pod.Labels["app"] == web }))
	s.T.Logf("booted at %s; back after %.1f s; mended at %s; caught up after %.1f s; %d calls",
		clock(booted), back.Sub(booted).Seconds(), clock(mended), rejoined.Sub(mended).Seconds(), len(calls))
}

// testOutageWithPowerOn has no boot to excuse a failure.
func testOutageWithPowerOn(s shop) {
	began, staying := time.Now(), s.pods("")
	s.cut()
	s.awaitEvictionTime()
	s.mend()
	s.awaitRejoin()
	time.Sleep(aftermath)
	s.expectUndisturbed(began, till)
	s.expectStayed(staying)
}

func names(pods []corev1.Pod) (names []string) {
	for _, pod := range pods {
		names = append(names, pod.Name)
	}
	return names
}

// podsThatRan returns the probes that had started before some time, and that nobody has deleted.
func (s shop) podsThatRan(before time.Time) []corev1.Pod {
	return slices.DeleteFunc(s.pods("shop"), func(pod corev1.Pod) bool {
		starts := s.records(pod.Name, probe.Started, ever)
		return pod.DeletionTimestamp != nil || len(starts) == 0 || starts[0].Time.After(before)
	})
}

// awaitBack returns when the last of some pods was ready, or the till's first success if that is later: it shows that kube-proxy and CoreDNS are back.
func (s shop) awaitBack(pods []corev1.Pod, booted time.Time) time.Time {
	s.T.Helper()
	var times []time.Time
	for _, pod := range pods {
		s.Await(pod.Name+" to be back", func() error {
			return site.Expect(len(s.records(pod.Name, probe.Ready, booted)) > 0, "it has started %d times since the boot", len(s.records(pod.Name, probe.Started, booted)))
		})
		times = append(times, s.records(pod.Name, probe.Ready, booted)[0].Time)
		if uid := s.lastStart(pod.Name).UID; uid != string(pod.UID) {
			s.T.Errorf("%s has the UID %s, and had %s", pod.Name, uid, pod.UID)
		}
	}
	back := slices.MaxFunc(append(times, s.awaitSuccess(s.nameOf(till), booted)), time.Time.Compare)
	if back.Sub(booted) > promisedBoot {
		s.T.Errorf("the pods were back only %s after the boot", back.Sub(booted))
	}
	return back
}

func (s shop) expectVolumes(pod string) {
	s.T.Helper()
	got := s.lastStart(pod).Volumes
	if strings.Count(got["token"], ".") != 2 {
		s.T.Errorf("%s has no token in its volume", pod)
	}
	delete(got, "token")
	want := map[string]string{"settings": "settings of " + s.Name, "key": "key of " + s.Name, "stock": "stock of " + s.Name}
	if !maps.Equal(got, want) {
		s.T.Errorf("%s has the volumes %v, want %v", pod, got, want)
	}
}

func (s shop) expectOwnShopAnswered(calls []probe.Record) {
	s.T.Helper()
	for _, call := range calls {
		if call.Failure == "" && !strings.HasPrefix(call.Answer, s.nameOf(web)) {
			s.T.Errorf("%s answered the till of %s", call.Answer, s.Name)
			return
		}
	}
}

// expectStayed checks that the cluster has the same pods still, and is not deleting them.
func (s shop) expectStayed(pods []corev1.Pod) {
	s.T.Helper()
	for _, pod := range pods {
		now := s.Cluster.Cluster.Get(s.T.Context(), fmt.Sprintf("/api/v1/namespaces/%s/pods/%s", pod.Namespace, pod.Name))
		if now.Get("metadata.uid").Str != string(pod.UID) || now.Get("metadata.deletionTimestamp").Exists() {
			s.T.Errorf("%s has not stayed: %s", pod.Name, now)
		}
	}
}

// testDeletionUnderAutonomy leaves the shop empty.
func testDeletionUnderAutonomy(s shop) {
	_, err := s.Kubectl("", "delete", "pod", s.nameOf(clerk), "--timeout=3m")
	s.Must(err)
	if len(s.records(s.nameOf(clerk), probe.Stopping, ever)) == 0 {
		s.T.Error("the deleted pod was never stopped")
	}
	_, err = s.Kubectl("", "drain", s.Name, "--ignore-daemonsets", "--force", "--timeout=3m")
	s.Must(err)
	if left := names(s.pods("k8s-app!=kube-proxy")); len(left) > 0 {
		s.T.Errorf("the drain has left %s", left)
	}
	_, err = s.Kubectl("", "uncordon", s.Name)
	s.Must(err)

	later := s.awaitPods(web, 2)
	s.cut()
	s.awaitEvictionTime()
	s.expectStayed(later)
	// This shows too that the outages were long enough.
	s.Patch("/api/v1/nodes/"+s.Name, `{"metadata":{"annotations":{"metarelay.io/autonomy":null}}}`)
	for _, pod := range later {
		s.Await(pod.Name+" to be evicted", func() error {
			return site.Expect(s.Get(s.Cluster.Cluster, s.Path("pods/"+pod.Name)).Get("metadata.deletionTimestamp").Exists(), "it stays")
		})
	}
}
