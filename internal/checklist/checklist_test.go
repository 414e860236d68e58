package checklist

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"
)

func TestClockIsJudgedByItsDistanceEitherWay(t *testing.T) {
	for ahead, want := range map[time.Duration]Verdict{0: Passed, 2 * time.Minute: Warned, -2 * time.Minute: Warned, time.Hour: Failed, -time.Hour: Failed} {
		var l List
		l.CompareClock("the cloud", http.Header{"Date": {time.Now().Add(-ahead).UTC().Format(http.TimeFormat)}})
		if got := l.Findings[0]; got.Verdict != want || strings.Contains(got.Detail, "behind") != (ahead < 0) {
			t.Errorf("%s ahead gives %+v, want %s", ahead, got, want)
		}
	}
}

func TestOnlyAFailureFailsTheCommandAndTextStaysText(t *testing.T) {
	for _, fails := range []bool{false, true} {
		cmd := Command("", func(_ context.Context, l *List) {
			l.Warn("disk", "small\x1b[2J", "Buy another.")
			if fails {
				l.Fail("clock", "wrong", "Set it.")
			}
		})
		var output strings.Builder
		cmd.SetOut(&output)
		cmd.SetErr(&output)
		cmd.SetArgs([]string{})
		if err := cmd.Execute(); (err != nil) != fails || !strings.Contains(output.String(), "Buy another.") || strings.Contains(output.String(), "\x1b") {
			t.Errorf("with a failure: %t, got %v and %q", fails, err, &output)
		}
	}
}
