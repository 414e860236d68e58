package metaserver

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/internal/bubble"
)

func bodyTo(t *testing.T, client io.Writer, sending int64) *body {
	budget := memory.NewBudget(16 << 20)
	budget.Sending.Add(sending)
	return &body{ctx: t.Context(), budget: budget, begin: func(bool, int) (io.Writer, error) { return client, nil }}
}

func TestBodyIsTheSameWhetherOrNotTheSendingShareIsFull(t *testing.T) {
	noise := make([]byte, 3*bufferSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	sizes := rapid.SliceOfN(rapid.SampledFrom([]int{0, 1, 700, bufferSize - 1, bufferSize, bufferSize + 1, len(noise)}), 0, 3)
	rapid.Check(t, func(r *rapid.T) {
		var got bytes.Buffer
		var want []byte
		taken := rapid.SampledFrom([]int64{0, 2<<20 - bufferSize, 2 << 20}).Draw(r, "taken")
		b := bodyTo(t, &got, taken)
		for _, object := range rapid.SliceOfN(sizes, 1, 3).Draw(r, "objects") {
			var pieces render.Pieces
			for _, size := range object {
				pieces = append(pieces, noise[len(noise)-size:])
			}
			want = append(want, slices.Concat(pieces...)...)
			if err := b.AddMade(smallWork, func() (render.Pieces, error) { return pieces, nil }); err != nil || b.torn {
				r.Fatalf("got %v; torn: %t", err, b.torn)
			}
		}
		if err := b.flush(true); err != nil || !bytes.Equal(got.Bytes(), want) || b.budget.Sending.Used() != taken {
			r.Fatalf("got %v and %d bytes, want %d; %d are counted", err, got.Len(), len(want), b.budget.Sending.Used())
		}
	})
}

func TestObjectThatIsMadeDifferentlyTheSecondTimeTearsTheBody(t *testing.T) {
	b, size := bodyTo(t, io.Discard, 2<<20), 2*bufferSize
	err := b.AddMade(smallWork, func() (render.Pieces, error) {
		size++
		return render.Pieces{make([]byte, size)}, nil
	})
	if !errors.Is(err, errChanged) || !b.torn {
		t.Errorf("got %v; torn: %t", err, b.torn)
	}
}

func TestStalledClientsDoNotMakeAnotherClientsObjectBeRenderedAgain(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const size = 1 << 20
		object, reading := render.Pieces{make([]byte, size)}, bodyTo(t, io.Discard, 0)
		for range 10 {
			unread, to := io.Pipe()
			defer unread.Close()
			stalled := bodyTo(t, to, 0)
			stalled.budget = reading.budget
			go func() { _ = stalled.AddMade(size, func() (render.Pieces, error) { return object, nil }) }()
		}
		time.Sleep(5 * time.Second)
		renderings := 0
		err := reading.AddMade(size, func() (render.Pieces, error) {
			renderings++
			return object, nil
		})
		if err != nil || renderings != 1 {
			t.Errorf("got %v after %d renderings", err, renderings)
		}
	})
}
