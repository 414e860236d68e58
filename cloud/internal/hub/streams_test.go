package hub

import (
	"testing"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

func TestViewsFramesWaitOnlyWhileMoreIsAboutToCome(t *testing.T) {
	const following, request, unchanged, changed, last = 2, 3, 4, 5, 6
	table := streamTable{open: map[uint64]streamState{}}
	receive := func(stream uint64, frame protocol.Frame) {
		if _, err := table.received(stream, frame, 1); err != nil {
			t.Fatal(err)
		}
	}
	expect := func(stream uint64, frame protocol.Frame, want time.Duration) {
		t.Helper()
		if got := table.sent(stream, protocol.Encode(frame)); got != want {
			t.Errorf("%T on stream %d waits %s, want %s", frame, stream, got, want)
		}
	}
	receive(following, &protocol.Subscribe{})
	expect(following, &protocol.Patch{}, 0)

	receive(request, &protocol.Channel{})
	expect(following, &protocol.Patch{}, answerWait)
	expect(request, &protocol.Turn{}, 0)
	expect(following, &protocol.Patch{}, 0)

	for _, stream := range []uint64{unchanged, changed, last} {
		receive(stream, &protocol.Subscribe{Abridged: true})
	}
	expect(unchanged, &protocol.Commit{Same: true}, resumeWait)
	expect(unchanged, &protocol.Live{Same: true}, resumeWait)
	expect(changed, &protocol.Snapshot{}, answerWait)
	expect(changed, &protocol.Live{}, answerWait)
	expect(last, &protocol.Live{Same: true}, 0)

	receive(request, &protocol.Turn{})
	receive(request, &protocol.Cancel{})
	expect(following, &protocol.Patch{}, 0)
}
