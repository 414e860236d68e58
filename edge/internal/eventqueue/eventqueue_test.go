package eventqueue

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func event(name string, size int) *corev1.Event {
	return &corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: name}, Message: strings.Repeat("m", size)}
}

func TestFullQueueDropsWhatWasLastRepeatedLongestAgo(t *testing.T) {
	s := nodetest.Store(t)
	q := Load(s, prometheus.NewRegistry())
	const size, fitting = 60 << 10, maxBytes / (60 << 10)
	for i := range fitting + 1 {
		if _, err := q.Add("ns", event(fmt.Sprint(i), size)); err != nil {
			t.Fatal(err)
		}
		if _, err := q.Repeat("ns", "0", []byte(`{"count":2}`)); err != nil {
			t.Fatal(err)
		}
	}
	q = Load(s, prometheus.NewRegistry())
	if key, _, _ := q.peek(); key != "ns/2" || len(q.entries) != fitting || q.bytes > maxBytes {
		t.Errorf("it begins with %s, and has %d Events of %d bytes", key, len(q.entries), q.bytes)
	}
	if _, err := q.Add("ns", event("huge", maxEventBytes)); err == nil {
		t.Error("it takes an Event of any size")
	}
}

func TestEventThatIsRepeatedDuringItsDeliveryStays(t *testing.T) {
	q := Load(nodetest.Store(t), prometheus.NewRegistry())
	_, _ = q.Add("ns", event("a", 1))
	key, delivered, _ := q.peek()
	_, _ = q.Repeat("ns", "a", []byte(`{"count":2}`))
	q.done(key, delivered)
	if _, next, _ := q.peek(); !strings.Contains(string(next.Event), `"count":2`) {
		t.Errorf("the queue has %s", next.Event)
	}
}

func TestOnlyTheAPIServersOwnRefusalDropsAnEvent(t *testing.T) {
	for err, want := range map[error]bool{
		apierrors.NewBadRequest(""): true, apierrors.NewUnauthorized(""): false, apierrors.NewTooManyRequests("", 1): false,
		apierrors.NewServiceUnavailable(""): false, uplink.ErrOffline: false, protocol.CloudForbidden.Because(""): false,
	} {
		if final(err) != want {
			t.Errorf("%#v is final: %v", err, !want)
		}
	}
}
