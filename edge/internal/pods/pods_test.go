package pods

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/selector"
)

// onePod is a cluster's copy.
type onePod string

func (p onePod) List(_ context.Context, _ *selector.Selector, visit func([]byte)) (uint64, error) {
	visit([]byte(p))
	return 1, nil
}

func (p onePod) Follow(_ context.Context, _ *selector.Selector, table nodeclient.Table) {
	table.Clear()
	table.Put([]byte(p))
	table.Publish()
}

func statusWith(address, container string) string {
	return fmt.Sprintf(`"podIP":%q,"containerStatuses":[{"name":"c","containerID":%q,"state":{"running":{}}}]`, address, container)
}

var before = onePod(`{"metadata":{"uid":"u","name":"p"},"status":{` + statusWith("10.0.0.1", "old") + `,
	"conditions":[{"type":"Ready","status":"False"},{"type":"ContainersReady","status":"True"}]}}`)

func loaded(s *store.Store, cluster onePod) *Table {
	table := Load("shop", s)
	cluster.Follow(context.Background(), nil, &follower{table: table})
	return table
}

func say(t *testing.T, table *Table, cluster onePod, patch []byte, taken bool) (premature bool) {
	settle, premature := table.Report(t.Context(), cluster, "", "p", patch)
	settle(taken)
	return premature
}

func expect(t *testing.T, table *Table, want string) {
	t.Helper()
	p := table.Current().Find("u")
	if got := fmt.Sprintf("%v ready=%v direct=%v", p.Addresses, p.Ready, p.Direct); got != want {
		t.Errorf("the pod is %s, not %s", got, want)
	}
}

func TestKubeletsWordOutlastsARestartOnlyWhileTheClusterLacksIt(t *testing.T) {
	s := nodetest.Store(t)
	table := loaded(s, before)
	expect(t, table, "[10.0.0.1] ready=true direct=true")
	patch := []byte(`{"status":{` + statusWith("10.0.0.2", "new") + `}}`)
	settle, _ := table.Report(t.Context(), before, "", "p", patch)
	expect(t, table, "[10.0.0.2] ready=true direct=false")
	settle(false)
	expect(t, loaded(s, before), "[10.0.0.2] ready=true direct=false")

	say(t, table, before, patch, true)
	after := onePod(`{"metadata":{"uid":"u","name":"p"},"status":{` + statusWith("10.0.0.3", "new") + `}}`)
	expect(t, loaded(s, after), "[10.0.0.3] ready=false direct=false")
	loaded(s, `{"metadata":{"uid":"other"}}`)
	if left := s.Entries(store.PodReports); len(left) > 0 {
		t.Errorf("a pod that has gone leaves %s", left)
	}
}

func TestContainerThatRanBeforeTheKubeletCameStaysDirect(t *testing.T) {
	table := loaded(nodetest.Store(t), before)
	say(t, table, before, []byte(`{"status":{"conditions":[{"type":"Ready","status":"False"}]}}`), true)
	expect(t, table, "[10.0.0.1] ready=false direct=true")
}

func TestPatchThatIsNotForThePodChangesNothing(t *testing.T) {
	table := loaded(nodetest.Store(t), before)
	for _, patch := range []string{`{"metadata":{"uid":"earlier"},"status":{"podIP":"10.0.0.9"}}`, `{"status":`, `[]`, `{"status":{"conditions":7}}`, `{"status":{"conditions":[7]}}`} {
		say(t, table, before, []byte(patch), false)
		expect(t, table, "[10.0.0.1] ready=true direct=true")
	}
}

func TestClosedReadinessGateKeepsAPodUnready(t *testing.T) {
	gated := onePod(`{"metadata":{"uid":"u"},"spec":{"readinessGates":[{"conditionType":"x"}]},"status":{"conditions":[{"type":"ContainersReady","status":"True"}]}}`)
	expect(t, loaded(nodetest.Store(t), gated), "[] ready=false direct=false")
}

func TestWordOfAKubeletThatHasLeftIsForgottenOnlineOnly(t *testing.T) {
	for online, want := range map[bool]string{true: "[10.0.0.1] ready=true direct=true", false: "[10.0.0.2] ready=true direct=true"} {
		nodetest.InBubble(t, func(t *testing.T) {
			table := Load("shop", nodetest.Store(t))
			var running sync.WaitGroup
			running.Go(func() { _ = table.Run(t.Context(), before, func() bool { return online }) })
			t.Cleanup(running.Wait)
			say(t, table, before, []byte(`{"status":{"podIP":"10.0.0.2"}}`), false)
			for range 30 {
				time.Sleep(11 * time.Second)
				table.KubeletCalled()
			}
			expect(t, table, "[10.0.0.2] ready=true direct=true")
			time.Sleep(2 * kubeletGoneAfter)
			synctest.Wait()
			expect(t, table, want)
		})
	}
}

func TestPodThatARestartedKubeletHasYetToProbeStaysReady(t *testing.T) {
	probed := onePod(strings.Replace(string(before), `"status"`, `"spec":{"containers":[{"readinessProbe":{"periodSeconds":10}}]},"status"`, 1))
	const unready, ready = `"conditions":[{"type":"Ready","status":"False"}]`, `"conditions":[{"type":"Ready","status":"True"}]`
	for name, c := range map[string]struct {
		cluster onePod
		wait    time.Duration
		patches []string
		stays   bool
	}{
		"not probed yet":    {probed, 15 * time.Second, []string{unready}, true},
		"probed by now":     {probed, 21 * time.Second, []string{unready}, false},
		"ready at first":    {probed, 0, []string{ready, unready}, true},
		"second container":  {probed, 0, []string{unready, ready, unready}, true},
		"another container": {probed, 0, []string{unready + "," + statusWith("10.0.0.1", "new")}, false},
		"without a probe":   {before, 0, []string{unready}, false},
	} {
		nodetest.InBubble(t, func(t *testing.T) {
			table, premature := loaded(nodetest.Store(t), c.cluster), false
			table.KubeletListed()
			time.Sleep(c.wait)
			for _, patch := range c.patches {
				premature = say(t, table, c.cluster, []byte(`{"status":{`+patch+`}}`), false)
			}
			if ready := table.Current().Find("u").Ready; ready != c.stays || premature != c.stays {
				t.Errorf("%s: it is ready: %v; the patch is held back: %v", name, ready, premature)
			}
			// A kubelet that lists again and again keeps no pod ready.
			for range 6 {
				time.Sleep(10 * time.Second)
				table.KubeletListed()
			}
			if table.Current().Find("u").Ready {
				t.Errorf("%s: it stays ready", name)
			}
		})
	}
}
