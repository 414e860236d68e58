package limit

import (
	"context"
	"testing"
	"time"

	"github.com/metarelay/metarelay/internal/bubble"
)

func TestClientThatHasAllItsTurnsHoldsNoOtherUp(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		turns := NewTurns(2, 1)
		take := func(client string) (func(), error) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			return turns.Take(ctx, client)
		}
		var releases []func()
		for _, c := range []struct {
			client string
			gets   bool
		}{{"a", true}, {"a", false}, {"b", true}, {"c", false}} {
			release, err := take(c.client)
			if (err == nil) != c.gets {
				t.Fatalf("%+v: %v", c, err)
			}
			if err == nil {
				releases = append(releases, release)
			}
		}
		for _, release := range releases {
			release()
		}
		if len(turns.byClient) != 0 {
			t.Errorf("%d clients are remembered", len(turns.byClient))
		}
	})
}
