package mirror

import (
	"errors"
	"testing"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/pkg/protocol"
)

var (
	errBroken   = errors.New("broken")
	errUnsynced = &protocol.Unsynced{Cause: "stuck"}
)

func TestStepMovesBetweenPhases(t *testing.T) {
	live := State{Phase: Live, Follow: true, Saved: 5, Heard: 7}
	for name, c := range map[string]struct {
		from   State
		in     Input
		to     State
		action Action
	}{
		"a start waits for the link":       {State{}, Input{Kind: Started, Version: 5}, State{Phase: Waiting, Saved: 5, Heard: 5}, Nothing},
		"a refresh subscribes once":        {State{Phase: Waiting, Polling: true}, Input{Kind: LinkUp}, State{Phase: Subscribed, Once: true}, Subscribe},
		"a refresh stops when caught up":   {State{Phase: Receiving, Once: true}, Input{Kind: Reported, Version: 7}, State{Phase: Stopped, Once: true, Heard: 7, Reports: 1}, Nothing},
		"a woken refresh subscribes again": {State{Phase: Receiving, Once: true, Follow: true}, Input{Kind: Reported}, State{Phase: Pausing, Once: true, Follow: true, Reports: 1}, Nothing},
		"a report ends a problem":          {State{Phase: Subscribed, Follow: true, Problem: errBroken}, Input{Kind: Reported}, State{Phase: Live, Follow: true, Reports: 1}, Nothing},
		"progress alone is not saved":      {live, Input{Kind: Progressed, Version: 9}, State{Phase: Live, Follow: true, Saved: 5, Heard: 9}, Nothing},
		"a heard version is saved":         {live, Input{Kind: Want, Version: 6}, State{Phase: Live, Follow: true, Saved: 5, Heard: 7, Wanted: 6}, Save},
		"an unheard version is asked for":  {live, Input{Kind: Require, Version: 9}, State{Phase: Live, Follow: true, Saved: 5, Heard: 7, Required: 9, Expected: 9, Polling: true}, Poll},
		"a cloud that is behind is left": {
			State{Phase: Live, Follow: true, Required: 9, Expected: 9, Polling: true}, Input{Kind: Reported, Version: 8},
			State{Phase: Pausing, Follow: true, Heard: 8, Required: 9, Expected: 9, Reports: 1}, Nothing,
		},
		"a need that arose during a poll is asked for": {
			State{Phase: Live, Follow: true, Required: 9, Polling: true}, Input{Kind: Reported, Version: 8},
			State{Phase: Live, Follow: true, Heard: 8, Required: 9, Expected: 9, Polling: true, Reports: 1}, Poll,
		},
		"an unsynced view that is behind asks for a list": {
			State{Phase: Subscribed, Heard: 7, Problem: errUnsynced}, Input{Kind: Require, Version: 9},
			State{Phase: Subscribed, Heard: 7, Problem: errUnsynced, Required: 9, Expected: 9, Polling: true}, Poll,
		},
		"it stays unsynced through that": {
			State{Phase: Subscribed, Problem: errUnsynced, Polling: true}, Input{Kind: SnapshotBegan},
			State{Phase: Receiving, Problem: errUnsynced, Polling: true}, Nothing,
		},
		"it asks again while it is behind": {
			State{Phase: Receiving, Follow: true, Heard: 9, Required: 11, Expected: 9, Polling: true}, Input{Kind: Unsynced, Err: errUnsynced},
			State{Phase: Subscribed, Follow: true, Heard: 9, Required: 11, Expected: 11, Polling: true, Problem: errUnsynced, Failures: 1}, Poll,
		},
		"another snapshot ends the trouble": {State{Phase: Subscribed, Problem: errUnsynced}, Input{Kind: SnapshotBegan}, State{Phase: Receiving}, Nothing},
		"a restore forgets versions":        {State{Saved: 5, Heard: 7, Wanted: 8, Required: 9}, Input{Kind: Restored, Version: 2}, State{Saved: 2, Heard: 2}, Nothing},
		"an interruption is no failure":     {State{Phase: Live}, Input{Kind: Interrupted}, State{Phase: Pausing}, Nothing},
		"a failure pauses":                  {State{Follow: true}, Input{Kind: Failed, Err: errBroken}, State{Phase: Pausing, Follow: true, Problem: errBroken, Failures: 1}, Nothing},
		"a failure ends a refresh":          {State{}, Input{Kind: Failed, Err: errBroken}, State{Phase: Stopped, Problem: errBroken, Failures: 1}, Nothing},
		"giving up stops":                   {State{Follow: true}, Input{Kind: GaveUp, Err: errBroken}, State{Phase: Stopped, Follow: true, Problem: errBroken, Failures: 1}, Nothing},
		"a pause ends":                      {State{Phase: Pausing}, Input{Kind: PauseOver}, State{Phase: Waiting}, Nothing},
		"an old pause ends nothing":         {live, Input{Kind: PauseOver}, live, Nothing},
	} {
		if to, action := Step(c.from, c.in); to != c.to || action != c.action {
			t.Errorf("%s: got %+v and action %d", name, to, action)
		}
	}
}

func TestStepKeepsItsInvariantsWhateverHappens(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, _ := Step(State{Follow: rapid.IntRange(0, 4).Draw(t, "follow") < 4}, Input{Kind: Started, Version: 3})
		for range 200 {
			in := Input{Kind: InputKind(rapid.IntRange(int(LinkUp), int(Stop)).Draw(t, "kind")), Version: rapid.Uint64Range(0, 30).Draw(t, "version"), Err: errBroken}
			if in.Kind == Unsynced {
				in.Err = errUnsynced
			}
			next, action := Step(s, in)
			for promise, kept := range map[string]bool{
				"Stopped is final":               s.Phase != Stopped || next == s && action == Nothing,
				"only the live or unsynced poll": action != Poll || next.Polling && (next.Phase == Live || next.Unsynced() != nil),
				"one poll is under way at once":  action != Poll || !s.Polling || in.Kind == Reported || in.Kind == Unsynced,
				"Saved is not above Heard":       next.Saved <= next.Heard,
				"only a restore goes back":       in.Kind == Restored || next.Saved >= s.Saved && next.Heard >= s.Heard,
				"a save has something to save":   action != Save || next.Saved < next.Heard,
				"only a report makes it live":    next.Phase != Live || s.Phase == Live || in.Kind == Reported && s.Follow && !s.Once,
			} {
				if !kept {
					t.Fatalf("broken: %s. %+v and %+v give %+v and action %d", promise, s, in, next, action)
				}
			}
			// Most runs would stop early otherwise.
			if next.Phase != Stopped || in.Version == 30 {
				s = next
			}
		}
	})
}
