// Package bubble is for tests that run in virtual time.
package bubble

import (
	"runtime"
	"testing"
	"testing/synctest"
)

// Test is synctest.Test on one thread, which the test binary keeps from then on. The race detector
// aborts if two threads fire a bubble's timers at once (golang/go#78156). It finds races on one too.
func Test(t *testing.T, test func(*testing.T)) {
	t.Helper()
	runtime.GOMAXPROCS(1)
	synctest.Test(t, test)
}
