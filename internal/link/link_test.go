package link

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestStreamsArriveWholeAndInOrderWithinThePeersLimit(t *testing.T) {
	const limit = 40_000
	rapid.Check(t, func(t *rapid.T) {
		q, a := sendQueue{lanes: map[uint64]*lane{}, maxBegun: limit}, assembler{limit: limit, partial: map[uint64][]byte{}}
		sent, got := map[uint64][]protocol.Encoded{}, map[uint64][]protocol.Encoded{}
		carry := func() bool {
			packet := q.fill(nil)
			if err := a.feed(packet, func(stream uint64, frame protocol.Encoded) error {
				got[stream] = append(got[stream], slices.Clone(frame))
				return nil
			}); err != nil || len(packet) > maxPacket {
				t.Fatalf("a packet of %d bytes: %v", len(packet), err)
			}
			return len(packet) > 0
		}
		for i := range rapid.IntRange(1, 30).Draw(t, "frames") {
			stream, frame := rapid.Uint64Range(2, 6).Draw(t, "stream"), bytes.Repeat([]byte{byte(i)}, rapid.IntRange(1, limit).Draw(t, "size"))
			q.push(stream, queued{Parcel: Parcel{Frame: frame}})
			if sent[stream] = append(sent[stream], frame); rapid.Bool().Draw(t, "carry") {
				carry()
			}
		}
		for carry() { // the condition is the body
		}
		for stream, frames := range sent {
			if !slices.EqualFunc(got[stream], frames, func(a, b protocol.Encoded) bool { return bytes.Equal(a, b) }) {
				t.Fatalf("stream %d got %d of %d frames", stream, len(got[stream]), len(frames))
			}
		}
		if q.size != 0 || q.begun != 0 || a.held != 0 {
			t.Fatalf("left over: %d queued, %d begun, %d held", q.size, q.begun, a.held)
		}
	})
}

func TestOnlyTheLargestBacklogIsShed(t *testing.T) {
	c := &Conn{wake: make(chan struct{}, 1), queue: sendQueue{lanes: map[uint64]*lane{}}}
	if c.Send(2, make([]byte, protocol.MaxObject), nil) != 0 {
		t.Error("one large object counts as falling behind")
	}
	for megabyte := make([]byte, 1<<20); c.queue.lanes[3] == nil || c.queue.lanes[3].backlog() < MaxBacklog-1<<20; {
		c.Send(3, megabyte, nil)
	}
	var shed uint64
	for shed == 0 {
		shed = c.Send(4, make([]byte, 1000), nil)
	}
	if shed != 3 || c.queue.lanes[2] == nil || c.queue.lanes[4] == nil {
		t.Errorf("stream %d was shed", shed)
	}
}

// lossy lets nothing reach the peer while lost is set, not even its closing.
type lossy struct {
	net.Conn
	lost *atomic.Bool
}

func (l lossy) Write(data []byte) (int, error) {
	if l.lost.Load() {
		return len(data), nil
	}
	return l.Conn.Write(data)
}

func (l lossy) Close() error {
	if l.lost.Load() {
		return l.SetDeadline(time.Now())
	}
	return l.Conn.Close()
}

type hijackable struct {
	*httptest.ResponseRecorder
	conn net.Conn
}

func (h hijackable) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return h.conn, bufio.NewReadWriter(bufio.NewReader(h.conn), bufio.NewWriter(h.conn)), nil
}

// handshake is a transport whose server is in memory, which lets a test run on a fake clock.
type handshake struct {
	client, server net.Conn
	accepted       *websocket.Conn
}

func (h *handshake) RoundTrip(r *http.Request) (response *http.Response, err error) {
	w := hijackable{httptest.NewRecorder(), h.server}
	h.accepted, err = websocket.Accept(w, r, nil)
	return &http.Response{StatusCode: w.Code, Header: w.Header(), Body: h.client}, err
}

func dialInMemory(t *testing.T, lost *atomic.Bool) (node, cloud *websocket.Conn) {
	t.Helper()
	a, b := net.Pipe()
	h := &handshake{client: lossy{a, lost}, server: lossy{b, lost}}
	ws, _, err := websocket.Dial(t.Context(), "ws://cloud", &websocket.DialOptions{HTTPClient: &http.Client{Transport: h}}) //nolint:bodyclose // it is the link
	if err != nil {
		t.Fatal(err)
	}
	return ws, h.accepted
}

func TestFrameOnAQuietLinkIsDatedByItsOwnPacket(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		ws, accepted := dialInMemory(t, new(atomic.Bool))
		dates := make(chan time.Time, 1)
		var node *Conn
		node = New(ws, Options{ReceiveLimit: 100, AsksDelays: true, Receive: func(stream uint64, _ protocol.Encoded) error {
			dates <- node.Arrived(stream)
			return nil
		}})
		cloud := New(accepted, Options{SendLimit: 100, TellsDelays: true})
		for _, c := range []*Conn{node, cloud} {
			go func() { _ = c.Run(t.Context()) }()
		}
		time.Sleep(protocol.HeartbeatInterval / 2)
		cloud.Send(2, []byte("frame"), nil)
		if age := time.Since(<-dates); age != 0 {
			t.Errorf("the frame counts as %s old", age)
		}
	})
}

func TestHeartbeatsKeepAQuietLinkAndProbesAndSilenceEndIt(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var lost, stalled atomic.Bool
		ws, accepted := dialInMemory(t, &lost)
		var packets atomic.Int64
		node, ended := New(ws, Options{Stalled: stalled.Store, Count: func(int, int) { packets.Add(1) }}), make(chan error, 2)
		for _, c := range []*Conn{node, New(accepted, Options{})} {
			go func() { ended <- c.Run(context.Background()) }()
		}
		time.Sleep(time.Hour + 5*time.Second)
		node.Probe()
		time.Sleep(10 * time.Second)
		if len(ended) > 0 || stalled.Load() || packets.Load() > 610 {
			t.Fatalf("after a quiet hour: %d ends, stalled %v, %d packets", len(ended), stalled.Load(), packets.Load())
		}
		lost.Store(true)
		silentFrom := time.Now()
		node.Probe()
		if time.Sleep(6 * time.Second); !stalled.Load() {
			t.Error("the probe did not notice")
		}
		for range cap(ended) {
			if err := <-ended; !errors.Is(err, ErrSilent) || time.Since(silentFrom) > 30*time.Second {
				t.Errorf("after %s: %v", time.Since(silentFrom), err)
			}
		}
	})
}

func TestWindowFillsAFastPathAndNotTheBuffersOfASlowOne(t *testing.T) {
	for _, path := range []struct {
		bytesPerSecond, least, most uint64
		trip                        time.Duration
	}{{32_000, minWindow, 64 << 10, 600 * time.Millisecond}, {2_500_000, 1_500_000, maxWindow, 600 * time.Millisecond}} {
		type ack struct {
			total uint64
			at    time.Time
		}
		w, now := window{size: minWindow}, time.Unix(0, 0)
		var acks []ack
		for free := now; now.Before(time.Unix(60, 0)); now, acks = acks[0].at, acks[1:] {
			for w.open() {
				w.onSend(maxPacket, now)
				if free.Before(now) {
					free = now
				}
				free = free.Add(maxPacket * time.Second / time.Duration(path.bytesPerSecond))
				acks = append(acks, ack{w.sent, free.Add(path.trip)})
			}
			w.onAck(acks[0].total, acks[0].at)
		}
		if w.size < path.least || w.size > path.most {
			t.Errorf("at %d bytes a second the window is %d", path.bytesPerSecond, w.size)
		}
	}
}

func FuzzAssembler(f *testing.F) {
	f.Add(appendFragment(appendFragment(nil, 2, []byte("ab"), true), 2, []byte("c"), false))
	f.Fuzz(func(t *testing.T, packet []byte) {
		a := assembler{limit: 64, partial: map[uint64][]byte{}}
		_ = a.feed(packet, func(_ uint64, frame protocol.Encoded) error { // an error is a fine answer
			if len(frame) == 0 {
				t.Fatal("an empty frame")
			}
			return nil
		})
		held := 0
		for _, part := range a.partial {
			held += len(part)
		}
		if held > a.limit {
			t.Fatalf("%d bytes are held", held)
		}
	})
}

func TestNoticesHaveABoundOfTheirOwn(t *testing.T) {
	c, megabyte, taken := &Conn{wake: make(chan struct{}, 1), queue: sendQueue{lanes: map[uint64]*lane{}}}, make([]byte, 1<<20), 0
	c.Send(2, megabyte, nil)
	c.Send(2, megabyte, nil)
	for c.Send(protocol.NoticeStream, megabyte, nil) == 0 {
		taken++
	}
	if taken != maxNotices>>20 || c.queue.lanes[2] == nil {
		t.Errorf("%d MiB of notices were taken, or they cost a view its backlog", taken)
	}
}
