package autonomy

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/cloud/internal/fleet"
)

const notReady, unreachable = corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable

var now = time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)

func tolerate(key string, seconds int64) corev1.Toleration {
	toleration := corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute}
	if seconds != unlimited {
		toleration.TolerationSeconds = &seconds
	}
	return toleration
}

func podWith(tolerations ...corev1.Toleration) *corev1.Pod {
	return &corev1.Pod{Spec: corev1.PodSpec{NodeName: "shop", Tolerations: tolerations}}
}

func annotated(value string) fleet.Node { return fleet.Node{Annotated: true, Autonomy: value} }

// settle returns the pod as the controller leaves it, and checks that one patch was enough.
func settle(t *testing.T, object *corev1.Pod, node fleet.Node) *corev1.Pod {
	t.Helper()
	must := func(text []byte, err error) []byte {
		if err != nil {
			t.Fatal(err)
		}
		return text
	}
	want, _ := summarize(object).wanted(node, now)
	if summarize(object).is(want) {
		return object
	}
	patched := &corev1.Pod{}
	must(nil, json.Unmarshal(must(jsonpatch.MergePatch(must(json.Marshal(object)), must(patchFor(object, want)))), patched))
	if want, _ := summarize(patched).wanted(node, now); !summarize(patched).is(want) {
		t.Fatalf("the pod needs another patch: %v", patched)
	}
	return patched
}

func expectTolerations(t *testing.T, object *corev1.Pod, want string) {
	t.Helper()
	var got []string
	for _, toleration := range object.Spec.Tolerations {
		seconds := "ever"
		if toleration.TolerationSeconds != nil {
			seconds = fmt.Sprint(*toleration.TolerationSeconds)
		}
		got = append(got, strings.TrimPrefix(toleration.Key, "node.kubernetes.io/")+"="+seconds)
	}
	if strings.Join(got, " ") != want {
		t.Errorf("the tolerations are %q, want %q", got, want)
	}
}

func TestLimitsAreLiftedAndPutBack(t *testing.T) {
	otherValue := corev1.Toleration{Key: unreachable, Value: "x", Effect: corev1.TaintEffectNoExecute}
	otherEffect := corev1.Toleration{Key: notReady, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoSchedule}
	for name, c := range map[string]struct {
		pod          *corev1.Pod
		kept, undone string
	}{
		"the defaults":      {podWith(tolerate(notReady, 300), tolerate(unreachable, 30)), "not-ready=ever unreachable=ever", "not-ready=300 unreachable=30"},
		"one that is long":  {podWith(tolerate(notReady, 7200), tolerate(unreachable, 300)), "not-ready=7200 unreachable=ever", "not-ready=7200 unreachable=300"},
		"one without limit": {podWith(tolerate(notReady, unlimited), tolerate(unreachable, 300)), "not-ready=ever unreachable=ever", "not-ready=ever unreachable=300"},
		"everything":        {podWith(corev1.Toleration{Operator: corev1.TolerationOpExists}), "=ever", "=ever"},
		"a short blanket":   {podWith(tolerate("", 60), tolerate(notReady, 9)), "unreachable=ever not-ready=ever =60 not-ready=9", "unreachable=60 not-ready=60 =60 not-ready=9"},
		"two for a taint":   {podWith(tolerate(notReady, 1), tolerate(notReady, 2), tolerate("", unlimited)), "not-ready=ever not-ready=2 =ever", "not-ready=1 not-ready=2 =ever"},
		"none":              {podWith(), "unreachable=ever not-ready=ever", "unreachable=0 not-ready=0"},
		"none that matches": {podWith(otherValue, otherEffect), "unreachable=ever not-ready=ever unreachable=ever not-ready=ever", "unreachable=0 not-ready=0 unreachable=ever not-ready=ever"},
	} {
		t.Run(name, func(t *testing.T) {
			object := c.pod
			for range 2 {
				object = settle(t, object, annotated("1h"))
				expectTolerations(t, object, c.kept)
				object = settle(t, object, fleet.Node{})
				expectTolerations(t, object, c.undone)
				if len(object.Annotations) > 0 {
					t.Errorf("the pod still has %v", object.Annotations)
				}
			}
		})
	}
}

func TestSecondsThatSomebodySetsMeanwhileBecomeThePodsOwn(t *testing.T) {
	object := settle(t, podWith(tolerate(notReady, 300), tolerate(unreachable, 300)), annotated("1h"))
	object.Spec.Tolerations = []corev1.Toleration{tolerate(notReady, 10), tolerate(unreachable, 7200)}
	object = settle(t, object, annotated("1h"))
	expectTolerations(t, object, "not-ready=ever unreachable=7200")
	expectTolerations(t, settle(t, object, fleet.Node{}), "not-ready=10 unreachable=7200")
}

func TestRecordThatIsNotTrueShortensNothing(t *testing.T) {
	for _, record := range []string{"", "nonsense", `{"` + notReady + `":"1"}`, `{"` + unreachable + `":1}`} {
		object := podWith(tolerate(notReady, unlimited), tolerate("", unlimited))
		object.Annotations = map[string]string{recordAnnotation: record}
		expectTolerations(t, settle(t, object, fleet.Node{}), "not-ready=ever =ever")
	}
}

func TestLimitComesBackSoThatThePodsOwnSecondsEndTheAutonomy(t *testing.T) {
	object := settle(t, podWith(tolerate(notReady, 60), tolerate(unreachable, 300)), annotated("1h"))
	node := annotated("1h")
	node.TaintedAt = now.Add(-50 * time.Minute)
	if want, next := summarize(object).wanted(node, now); want != (lifts{true, true}) || next.Sub(now) != 5*time.Minute {
		t.Errorf("got %v until %v", want, next)
	}
	node.TaintedAt = now.Add(-55 * time.Minute)
	object = settle(t, object, node)
	expectTolerations(t, object, "not-ready=ever unreachable=300")
	node.Autonomy = "2h"
	expectTolerations(t, settle(t, object, node), "not-ready=ever unreachable=ever")
	expectTolerations(t, settle(t, object, annotated("0")), "not-ready=60 unreachable=300")
}

func TestBadValueAndDeletedPodChangeNothing(t *testing.T) {
	plain := podWith(tolerate(notReady, 300), tolerate(unreachable, 300))
	kept := settle(t, plain, annotated("1h"))
	deleted := plain.DeepCopy()
	deleted.DeletionTimestamp = &metav1.Time{Time: now}
	if settle(t, plain, annotated("soon")) != plain || settle(t, kept, annotated("soon")) != kept || summarize(deleted) != (pod{}) {
		t.Error("a pod would be patched")
	}
}

func TestDurationsMayHaveDays(t *testing.T) {
	for text, want := range map[string]time.Duration{"720h": 30 * day, "30d": 30 * day, "1d12h": 36 * time.Hour, "90s": 90 * time.Second, "0": 0} {
		if got, err := parseDuration(text); got != want || err != nil {
			t.Errorf("%q is %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "true", "30", "d", "-1h", "-1d", "1d-1h", "1.5d", "30days", "1w", "106752d", "99999999999999999999d"} {
		if got, err := parseDuration(text); err == nil {
			t.Errorf("%q is %v", text, got)
		}
	}
}
