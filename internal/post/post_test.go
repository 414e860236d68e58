package post

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// connect joins two offices, and runs them until the test ends.
func connect(t *testing.T, near, far *Office) (toFar, toNear *Line) {
	there, back := make(chan protocol.Encoded, 1000), make(chan protocol.Encoded, 1000)
	toFar, toNear = near.Open("far", func(f protocol.Encoded) { there <- f }), far.Open("near", func(f protocol.Encoded) { back <- f })
	for wire, line := range map[chan protocol.Encoded]*Line{there: toNear, back: toFar} {
		go func() { _ = line.office.Run(t.Context()) }()
		go func() {
			for {
				select {
				case encoded := <-wire:
					frame, _ := protocol.Decode(encoded, protocol.MaxUpstream)
					line.Receive(frame)
				case <-t.Context().Done():
					return
				}
			}
		}()
	}
	return toFar, toNear
}

func TestSlowModuleHoldsOnlyItsOwnSenderBackAndKeepsTheOrderAcrossConnections(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		near, far, gate := NewOffice(), NewOffice(), make(chan struct{})
		var got, want []string
		far.Handle("slow", func(_ context.Context, peer string, content []byte) { <-gate; got = append(got, peer+string(content)) })
		far.Handle("quick", func(context.Context, string, []byte) { panic("a handler's own fault") })
		first, _ := connect(t, near, far)
		second, _ := connect(t, near, far)
		var sending sync.WaitGroup
		done := make(chan struct{}, 200)
		sending.Go(func() {
			for i := range 200 {
				if err := []*Line{first, second}[min(i/10, 1)].Send(t.Context(), "slow", fmt.Append(nil, i)); err != nil {
					t.Error(err)
				}
				want = append(want, fmt.Sprint("near", i))
				done <- struct{}{}
			}
		})
		synctest.Wait()
		if len(done) < promptMessages || len(done) > promptMessages+1 {
			t.Errorf("%d messages were taken by a module that handles none", len(done))
		}
		if err := errors.Join(second.Send(t.Context(), "quick", nil), second.Send(t.Context(), "quick", nil)); err != nil {
			t.Error(err)
		}
		close(gate)
		sending.Wait()
		if synctest.Wait(); !slices.Equal(got, want) {
			t.Errorf("got %v", got)
		}
	})
}

func TestHandlersMayAnswerEachOther(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		offices, ended := []*Office{NewOffice(), NewOffice()}, make(chan struct{})
		var lines [2]*Line
		for i, o := range offices {
			o.Handle("rally", func(ctx context.Context, _ string, content []byte) {
				if len(content) == 20 {
					ended <- struct{}{}
				} else if err := lines[i].Send(ctx, "rally", append(content, 0)); err != nil {
					t.Error(err)
				}
			})
		}
		lines[0], lines[1] = connect(t, offices[0], offices[1])
		if err := errors.Join(lines[0].Send(t.Context(), "rally", nil), lines[1].Send(t.Context(), "rally", nil)); err != nil {
			t.Fatal(err)
		}
		<-ended
		<-ended
		synctest.Wait() // the last receipts are still on their way
	})
}

func TestFailuresSayWhatBecameOfTheMessage(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		line, _ := connect(t, NewOffice(), NewOffice())
		var deaf *Line
		deaf = NewOffice().Open("deaf", func(protocol.Encoded) { deaf.Close() })
		for want, err := range map[string]error{
			`nothing there handles messages for "absent"`: line.Send(t.Context(), "absent", nil),
			"over the size limit":                         line.Send(t.Context(), "a", make([]byte, protocol.MaxMessage+1)),
			"is no name":                                  line.Send(t.Context(), "", nil),
			"not connected":                               (*Line)(nil).Send(t.Context(), "a", nil),
			"unknown whether the message arrived":         deaf.Send(t.Context(), "a", nil),
		} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	})
}

func TestPeerThatIgnoresTheWindowIsRefused(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		o, taken := NewOffice(), 0
		o.Handle("stuck", func(ctx context.Context, _ string, _ []byte) { <-ctx.Done() })
		go func() { _ = o.Run(t.Context()) }()
		for range 1000 {
			if o.accept(address{"node", "stuck"}, nil, func() {}) == nil {
				taken++
			}
		}
		if taken > promptMessages+protocol.MessageWindow+1 {
			t.Errorf("the mailbox took %d messages", taken)
		}
	})
}

func TestHandlersWithFullMailboxesStillAnswerEachOther(t *testing.T) {
	const count = 500
	bubble.Test(t, func(t *testing.T) {
		offices, gate := []*Office{NewOffice(), NewOffice()}, make(chan struct{})
		var lines [2]*Line
		var answers atomic.Int64
		for i, o := range offices {
			o.Handle("echo", func(ctx context.Context, _ string, content []byte) {
				if <-gate; len(content) == 0 {
					answers.Add(1)
				} else if err := lines[i].Send(ctx, "echo", nil); err != nil {
					t.Error(err)
				}
			})
		}
		lines[0], lines[1] = connect(t, offices[0], offices[1])
		for _, line := range lines {
			go func() {
				for range count {
					_ = line.Send(t.Context(), "echo", []byte("ping")) // the count tells
				}
			}()
		}
		synctest.Wait()
		close(gate)
		if synctest.Wait(); answers.Load() != int64(2*count) {
			t.Errorf("%d of %d messages were answered", answers.Load(), 2*count)
		}
	})
}
