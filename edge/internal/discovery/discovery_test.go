package discovery

import (
	"context"
	"fmt"
	"reflect"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const group = "/apis/example.com/v1"

// rig is a cache whose cloud has one group.
type rig struct {
	*Cache
	t     *testing.T
	cloud *nodetest.Cloud

	mu        sync.Mutex
	resources []string
	refusing  bool
	questions int
}

func inBubble(t *testing.T, test func(*rig)) {
	nodetest.InBubble(t, func(t *testing.T) {
		r := &rig{t: t, cloud: nodetest.NewCloud(), resources: []string{"mice"}}
		r.Cache = New(nodetest.Store(t), r.cloud.Uplink, time.Time{})
		r.cloud.Answer(r.answer)
		r.cloud.Connect()
		ctx, stop := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { _ = r.Run(ctx) }) // it has no error
		defer running.Wait()
		defer stop()
		r.expect("mice", true)
		test(r)
	})
}

func (r *rig) answer(frame protocol.Frame) protocol.Frame {
	// A refresh takes time, or a reader that waits for the clock would spin.
	time.Sleep(100 * time.Millisecond)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.questions++
	request, is := frame.(*protocol.Discover)
	if !is || r.refusing {
		return &protocol.Refusal{Reason: protocol.Unavailable}
	}
	answer := &protocol.Documents{}
	if request.Have != nil {
		answer.Drop = *request.Have
	}
	for path, body := range map[string]string{
		"/apis": `{"groups":[{"name":"example.com","versions":[{"version":"v1"}]}]}`,
		group:   `{"resources":[{"name":"` + strings.Join(r.resources, `"},{"name":"`) + `"}]}`,
	} {
		d := protocol.Document{Path: path, ContentType: "application/json", Body: []byte(body)}
		answer.Sum += d.Hash()
		answer.Put = append(answer.Put, d)
	}
	return answer
}

func (r *rig) set(refusing bool, resources ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.refusing, r.resources = refusing, resources
}

func (r *rig) notify(sum uint64) {
	r.cloud.Uplink.Handle(uplink.Inbound{Stream: protocol.NoticeStream, Frame: &protocol.Documents{Sum: sum}, Taken: func() {}})
	time.Sleep(time.Second)
}

func (r *rig) expect(resource string, current bool) {
	r.t.Helper()
	if is := r.Current(r.t.Context(), group); is != current || !strings.Contains(string(r.Get(group, "application/json")), resource) {
		r.t.Fatalf("current is %v, and the document %s; want %v and %s", is, r.Get(group, "application/json"), current, resource)
	}
}

// asks says whether a read of a path asks the cloud.
func (r *rig) asks(path string) bool {
	count := func() int {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.questions
	}
	before := count()
	r.Current(r.t.Context(), path)
	return count() > before
}

func definition(resource, status string) Change {
	answer := fmt.Sprintf(`{"metadata":{"name":"%s.example.com"},"spec":{"versions":[{"name":"v1","served":true},{"name":"v2"}]},"status":{%s}}`, resource, status)
	return Write{Resource: definitions, Answer: []byte(answer)}.Change()
}

func TestCopyFollowsNoticesAndIsNotCurrentWhileTheCloudCannotSay(t *testing.T) {
	inBubble(t, func(r *rig) {
		if r.asks(group) {
			r.t.Error("a read asks the cloud")
		}
		r.set(false, "rats")
		r.notify(1)
		r.expect("rats", true)

		r.set(true, "voles")
		r.notify(0)
		time.Sleep(time.Hour)
		r.expect("rats", false)
		if age := time.Since(r.CurrentAt()); age < time.Hour || age > time.Hour+time.Minute {
			r.t.Errorf("the copy is said to be %s old", age)
		}
		r.set(false, "rats")
		r.notify(r.documents.Load().sum)
		r.expect("rats", true)
	})
}

func TestCopyIsNotCurrentInAnOutageAndIsAfterIt(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.cloud.Cut()
		r.expect("mice", false)
		r.set(false, "rats")
		r.cloud.Connect()
		r.expect("rats", true)
		r.cloud.Greet(true, 0)
		r.expect("rats", false)
		synctest.Wait()
		r.set(false, "voles")
		r.cloud.Greet(false, 0)
		r.expect("voles", true)
	})
}

func TestReadWaitsForAWriteThatIsPublishedLateAndThenNoLongerAsks(t *testing.T) {
	inBubble(t, func(r *rig) {
		r.Expect(definition("rats", ""))
		time.AfterFunc(3*time.Second, func() { r.set(false, "mice", "rats") })
		if r.asks("/version") || r.asks("/apis/apps/v1") {
			r.t.Error("a read that the write cannot change asks the cloud")
		}
		r.expect("rats", true)
		if r.asks(group) {
			r.t.Error("a read asks the cloud after the write has shown")
		}
	})
}

func TestWriteThatIsNeverPublishedHoldsReadsBriefly(t *testing.T) {
	inBubble(t, func(r *rig) {
		for change, hold := range map[string]time.Duration{"": holdTime, `"conditions":[{"type":"NamesAccepted","status":"False"}]`: 0} {
			began := time.Now()
			r.Expect(definition("rats", change))
			r.expect("mice", true)
			if held := time.Since(began); held < hold || held > hold+time.Second || !r.asks("/apis") {
				r.t.Errorf("with the status {%s}, a read was held for %s, or the next not checked", change, held)
			}
			if time.Sleep(checkTime); r.asks("/apis") {
				r.t.Error("reads are checked for good")
			}
		}
	})
}

func TestDocumentThatTheCloudCannotReadHoldsOneReadInAnHour(t *testing.T) {
	inBubble(t, func(r *rig) {
		expectHeld := func(path string, want time.Duration) {
			began := time.Now()
			r.Await(r.t.Context(), path)
			if held := time.Since(began); held != want {
				r.t.Errorf("a read of %s was held for %s, want %s", path, held, want)
			}
		}
		expectHeld(group, 0)
		expectHeld("/apis/slow.example.com/v1", arrivalWait)
		expectHeld("/apis/slow.example.com/v1", 0)
		expectHeld("/apis/other.example.com/v1", arrivalWait)
		time.Sleep(missedTime)
		expectHeld("/apis/slow.example.com/v1", arrivalWait)
	})
}

func TestPendingWritesAreBounded(t *testing.T) {
	var ws writes
	for i := range 3 * maxWrites {
		ws.add(Change{effect: servesResource, group: fmt.Sprint("g", i), name: "mice"})
	}
	if len(ws.pending) > maxWrites || !ws.concern("/apis/g0/v1") {
		t.Errorf("%d are pending, and the first is: %v", len(ws.pending), ws.concern("/apis/g0/v1"))
	}
}

func TestChangeIsReadFromAnyFormat(t *testing.T) {
	field := func(number byte, parts ...string) string {
		value := strings.Join(parts, "")
		return string([]byte{number<<3 | 2, byte(len(value))}) + value
	}
	message := field(1, field(1, "mice.a.b")) + field(2, field(7, field(1, "v1"), "\x10\x01"), field(7, field(1, "v2"), "\x10\x00"))
	protobuf := "k8s\x00" + field(2, message)
	served := Change{effect: servesResource, group: "a.b", name: "mice", versions: []string{"v1"}}
	for answer, want := range map[string]Change{
		"metadata: {name: mice.a.b}\nspec:\n  versions: [{name: v1, served: true}, {name: v2}]\n": served,
		protobuf: served,
		"k8s\x00" + field(2, message, field(3, field(1, field(1, "NamesAccepted"), field(2, "False")))): {group: "a.b", name: "mice"},
		`{"metadata":{"name":"mice.a.b"}}`:                         {group: "a.b", name: "mice"},
		`{"metadata":{"name":"mice.a.b","deletionTimestamp":"x"}}`: {effect: servesResource, group: "a.b", name: "mice"},
		protobuf[:len(protobuf)-3]:                                 {}, "{": {}, "": {},
	} {
		if got := (Write{Resource: definitions, Answer: []byte(answer)}).Change(); !reflect.DeepEqual(got, want) {
			t.Errorf("%q: got %+v, want %+v", answer, got, want)
		}
	}
}
