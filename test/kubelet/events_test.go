//go:build linux && node

package kubelet

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcore "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"

	"github.com/metarelay/metarelay/test/internal/site"
)

// recorder is the kubelet's own, from client-go.
func (n *node) recorder() func(reason string) {
	config := n.config()
	config.ContentType = runtime.ContentTypeProtobuf
	client, err := kubernetes.NewForConfig(config)
	n.Must(err)
	broadcaster := record.NewBroadcaster()
	n.T.Cleanup(broadcaster.Shutdown)
	broadcaster.StartRecordingToSink(&typedcore.EventSinkImpl{Interface: client.CoreV1().Events("")})
	recorder := broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "kubelet", Host: n.Name})
	return func(reason string) {
		recorder.Event(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: n.Namespace, Name: "till"}}, corev1.EventTypeNormal, reason, "it happened")
	}
}

func (n *node) awaitCounts(want string) {
	n.T.Helper()
	n.Eventually("the Events", func() error {
		got := n.Get(n.Cluster, n.Path("events?fieldSelector=source%3Dkubelet")).Get("items.#.[reason,count]").Raw
		return site.Expect(got == want, "they are %s, not %s", got, want)
	})
}

func TestEventsOfAnOutageArriveWithTheirOwnTimesAndCounts(t *testing.T) {
	n := newNode(t)
	s, ctx, happen := n.Site, t.Context(), n.recorder()
	happen("Before")
	n.awaitCounts(`[["Before",1]]`)
	s.Cut(n.Edge)
	for _, reason := range []string{"Before", "During", "During", "Before", "During"} {
		happen(reason)
	}
	// The recorder keeps their order.
	happen("Last")
	s.AwaitMetric(n.Admin, 3, "metarelay_edge_events_queued")
	const old = `{"metadata":{"name":"zz"},"involvedObject":{"namespace":%q},"reason":"Old","source":{"component":"kubelet"},"count":1,"lastTimestamp":%q}`
	then := time.Now().Add(-20 * time.Minute).UTC().Format(time.RFC3339)
	s.Do(n.kubelet, http.MethodPost, s.Path("events"), fmt.Sprintf(old, s.Namespace, then))
	s.Do(n.kubelet, http.MethodPost, "/api/v1/namespaces/no-such/events", fmt.Sprintf(old, "no-such", then))

	// Nothing else is queued or faked.
	s.ExpectStatus(n.API.Do(ctx, http.MethodPost, s.Path("events"), `{"metadata":{"name":"of-a-pod"}}`), http.StatusServiceUnavailable)
	s.ExpectStatus(n.Plain.Do(ctx, http.MethodPost, s.Path("events"), `{"metadata":{"name":"plain"}}`), http.StatusServiceUnavailable)
	s.ExpectStatus(n.kubelet.Do(ctx, http.MethodPost, s.Path("events?dryRun=All"), `{"metadata":{"name":"dry"}}`), http.StatusServiceUnavailable)
	s.ExpectStatus(n.kubelet.Do(ctx, http.MethodPatch, "/api/v1/nodes/"+n.Name+"/status", `{}`), http.StatusServiceUnavailable)

	s.Crash(n.Process)
	s.Mend(n.Edge)
	n.awaitCounts(`[["Before",3],["During",3],["Last",1],["Old",1]]`)
	if got := s.Get(s.Cluster, s.Path("events/zz")).Get("lastTimestamp").Str; got != then {
		t.Errorf("the Event is of %s, not of %s", got, then)
	}
	s.AwaitMetric(n.Admin, 0, "metarelay_edge_events_queued")
	s.AwaitMetric(n.Admin, 1, "metarelay_edge_events_dropped_total")
	happen("During")
	n.awaitCounts(`[["Before",3],["During",4],["Last",1],["Old",1]]`)
}
