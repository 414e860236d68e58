package flow

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"reflect"
	"runtime"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// inBubble keeps zstd's channels from passing between bubbles. The decoder is made outside, and two collections empty the pool of encoders.
func inBubble(t *testing.T, test func(*testing.T)) {
	forgetEncoders := func() {
		runtime.GC()
		runtime.GC()
	}
	_, _ = protocol.Decode(protocol.Encode(&protocol.Body{Data: make([]byte, 1000)}), protocol.MaxUpstream)
	defer forgetEncoders()
	bubble.Test(t, test)
}

// pair is a sender and a receiver, with a link between them that takes a frame's time for each.
type pair struct {
	*Sender
	*Receiver
	frames chan func()
	pieces []int
}

const frameTime = 10 * time.Millisecond

func newPair(t *testing.T, window Window) *pair {
	p := &pair{frames: make(chan func(), 1)}
	credit := 0
	if window.Granted {
		credit = window.Size
	}
	p.Sender = NewSender(func(encoded protocol.Encoded, sent chan<- struct{}) {
		if len(p.frames) > 0 {
			t.Error("a second frame is in the link's queue")
		}
		frame, _ := protocol.Decode(encoded, protocol.MaxUpstream)
		body, _ := frame.(*protocol.Body)
		p.pieces = append(p.pieces, len(body.Data))
		p.frames <- func() {
			p.Put(body)
			close(sent)
		}
	}, credit)
	p.Receiver = NewReceiver(t.Context(), window, p.Grant)
	go func() {
		for {
			select {
			case <-t.Context().Done():
				return
			case <-time.After(frameTime):
			}
			select {
			case deliver := <-p.frames:
				deliver()
			default:
			}
		}
	}()
	return p
}

func (p *pair) start(t *testing.T, from Source) <-chan error {
	done := make(chan error, 1)
	go func() { done <- p.Copy(t.Context(), from) }()
	return done
}

// counted is endless noise.
type counted struct{ read int }

func (c *counted) Read(into []byte) (int, error) {
	c.read += len(into)
	return rand.NewChaCha8([32]byte{}).Read(into)
}

func pause() {
	time.Sleep(time.Minute)
	synctest.Wait()
}

func TestBytesArriveWholeWithTheirTrailerInAnyWindow(t *testing.T) {
	data, _ := io.ReadAll(io.LimitReader(rand.NewChaCha8([32]byte{}), 200_000))
	trailer := map[string][]string{"A": {"b"}}
	for _, linger := range []time.Duration{0, frameTime / 3} {
		for _, window := range []Window{
			{Size: protocol.NarrowWindow}, {Size: protocol.BodyWindow, Granted: true}, {Size: protocol.NarrowWindow, Budget: NewBudget(16<<20, 16<<20)},
		} {
			inBubble(t, func(t *testing.T) {
				p := newPair(t, window)
				from, to := io.Pipe()
				go func() {
					random := rand.New(rand.NewPCG(1, 1))
					for rest := data; len(rest) > 0; time.Sleep(time.Duration(random.IntN(3)) * time.Millisecond) {
						n, _ := to.Write(rest[:min(len(rest), 1<<random.IntN(16))])
						rest = rest[n:]
					}
					to.Close()
				}()
				done := p.start(t, Source{Reader: from, Linger: linger, Trailer: func() map[string][]string { return trailer }})
				got, err := io.ReadAll(iotest.HalfReader(p))
				if err = errors.Join(err, <-done); err != nil || !bytes.Equal(got, data) || !reflect.DeepEqual(p.Trailer(), trailer) {
					t.Errorf("%+v: got %d bytes, %v, %v", window, len(got), p.Trailer(), err)
				}
			})
		}
	}
}

func TestSourceIsReadNoFurtherThanTheWindow(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		p, source := newPair(t, Window{Size: protocol.NarrowWindow}), &counted{}
		done := p.start(t, Source{Reader: source})
		pause()
		if source.read != 0 {
			t.Errorf("%d bytes were read before anybody wanted them", source.read)
		}
		_, _ = p.Read(make([]byte, 1))
		pause()
		if source.read != protocol.NarrowWindow {
			t.Errorf("%d bytes were read for a reader that has stalled", source.read)
		}
		p.Grant(&protocol.Credit{End: true})
		if err := <-done; !errors.Is(err, ErrClosed) {
			t.Errorf("the copy ended with %v", err)
		}
	})
}

func TestWindowsGrowOnlyWhenBusyAndWithinTheBudget(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		const inAll, each = 12 << 20, 8 << 20
		budget := NewBudget(inAll, each)
		// ahead is how far a sender gets once its reader has stalled.
		ahead := func(client string, between time.Duration) (*pair, int) {
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			p, source := newPair(t, Window{Size: protocol.NarrowWindow, Budget: budget, Client: client}), &counted{}
			go p.Copy(ctx, Source{Reader: source}) //nolint:errcheck // it ends with ctx
			const reads, size = 100, 4 << 10
			for range reads {
				_, _ = io.ReadFull(p, make([]byte, size))
				time.Sleep(between)
			}
			time.Sleep(time.Second)
			synctest.Wait()
			return p, source.read - reads*size
		}
		if _, got := ahead("idle", busyTime); got > protocol.NarrowWindow {
			t.Errorf("a trickle has a window of %d", got)
		}
		first, got := ahead("greedy", 0)
		if got < MaxWindow-maxPiece || got > MaxWindow {
			t.Errorf("a copy has a window of %d", got)
		}
		all := []*pair{first}
		for range 40 {
			p, more := ahead("greedy", 0)
			all, got = append(all, p), got+more
		}
		if got > each+len(all)*protocol.NarrowWindow {
			t.Errorf("one client's windows hold %d", got)
		}
		other, got := ahead("other", 0)
		if got < 16*protocol.NarrowWindow {
			t.Errorf("another client has a window of %d", got)
		}
		for _, p := range append(all, other) {
			_ = p.Close()
		}
		if budget.total != 0 || len(budget.byClient) != 0 {
			t.Errorf("%d bytes were not given back: %v", budget.total, budget.byClient)
		}
	})
}

func TestLingeringJoinsPartsAndHoldsNoneBack(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		p := newPair(t, Window{Size: protocol.BodyWindow, Granted: true})
		from, to := io.Pipe()
		done := p.start(t, Source{Reader: from, Linger: time.Second})
		_, _ = io.WriteString(to, "a")
		_, _ = io.WriteString(to, "b")
		pause()
		_, _ = io.WriteString(to, "c")
		to.Close()
		if err := <-done; err != nil || !reflect.DeepEqual(p.pieces, []int{2, 1}) {
			t.Errorf("the frames had %v bytes, %v", p.pieces, err)
		}
	})
}

func TestReceiverKeepsWhatCameBeforeAFailureAndNothingBeyondItsCredit(t *testing.T) {
	r := NewReceiver(t.Context(), Window{Size: protocol.NarrowWindow, Granted: true}, func(*protocol.Credit) {})
	for range 2 * protocol.NarrowWindow {
		r.Put(&protocol.Body{Data: []byte("x")})
	}
	r.Put(&protocol.Body{End: true})
	if len(r.pieces) > protocol.NarrowWindow/joinUpTo {
		t.Errorf("single bytes are held in %d pieces", len(r.pieces))
	}
	if got, err := io.ReadAll(r); len(got) != protocol.NarrowWindow || !errors.Is(err, ErrOverrun) {
		t.Errorf("got %d bytes, %v", len(got), err)
	}
}
