package source

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

func TestDivertedWatchThatHasHadNothingGoesOnWhereItLeftItsView(t *testing.T) {
	withRouter(t, func(t *testing.T, r *rig) {
		first := r.Put("a/x", 10)
		c := r.watch("a", 0)
		r.Stall()
		time.Sleep(time.Second)
		r.Cut()
		r.Compact()
		r.Connect()
		time.Sleep(2 * longestPause)
		second := r.Put("a/x", 10)
		synctest.Wait()
		if want := fmt.Sprintf("ADDED a/x@%d, MODIFIED a/x@%d, ", first, second); c.String() != want {
			t.Errorf("got %q, want %q", c, want)
		}
	})
}
