package access

import (
	"errors"
	"slices"
	"testing"
	"time"
	"unique"

	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/pkg/selector"
)

func TestOnlyANoTakesAVerbAway(t *testing.T) {
	scope, _ := selector.Parse(services)
	failed := errors.New("502")
	for name, c := range map[string]struct {
		before permissions
		answer decision
		stays  bool
	}{
		"no":                                      {permissions{"watch": byOther}, decision{}, false},
		"the authorizer that gave it fails":       {permissions{"watch": byOther}, decision{err: failed, abstained: true}, true},
		"an authorizer fails before RBAC's turn":  {permissions{"watch": byRBAC}, decision{err: failed}, true},
		"one fails, and RBAC no longer allows it": {permissions{"watch": byRBAC}, decision{err: failed, abstained: true}, false},
		"one fails, and there was no right":       {permissions{}, decision{err: failed, abstained: true}, false},
	} {
		if _, stays := c.before.after(answers{"watch": c.answer}, scope)["watch"]; stays != c.stays {
			t.Errorf("%s: the verb stays: %v", name, stays)
		}
	}
	if left := (permissions{"get": byRBAC, "list": byRBAC}).after(answers{"list": {}}, scope); len(left) != 0 {
		t.Errorf("without a list, a get of no name leaves %v", left)
	}
}

func TestUsersTakeTurnsHoweverManyRightsOneHas(t *testing.T) {
	all := newRights(nil, nil)
	for i, name := range []string{"many", "many", "many", "few"} {
		due := time.Now().Add(time.Duration(i-10) * time.Second)
		all.held[rightKey{user: unique.Make(string(rune(i)))}] = &right{user: user{Name: name}, may: permissions{"get": byOther}, dueAt: due}
	}
	var order []string
	for _, held := range all.due(fromOthers) {
		order = append(order, held.user.Name)
	}
	if !slices.Equal(order, []string{"many", "few", "many", "many"}) {
		t.Errorf("got %v", order)
	}
}

func TestSlowChecksHoldUpNoOther(t *testing.T) {
	// The bubble fails the test if the second check waits for the first.
	bubble.Test(t, func(t *testing.T) {
		checks, answered := newLane(1), make(chan struct{})
		checks.start(t.Context(), func() { <-answered })
		checks.start(t.Context(), func() { close(answered) })
		checks.wait()
	})
}
