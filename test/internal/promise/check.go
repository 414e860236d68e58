package promise

import (
	"fmt"
	"slices"
	"time"
)

// Violation is the first place where a history breaks one rule of a promise.
type Violation struct {
	Promise string
	// Rule is a fixed text, by which the failures of many runs can be grouped.
	Rule   string
	Detail string
	// Query and At say which part of the history matters.
	Query Query
	At    time.Duration
}

func (v Violation) String() string {
	return fmt.Sprintf("%s is broken, as %s. At %s, %v: %s", v.Promise, v.Rule, clock(v.At), v.Query, v.Detail)
}

// report takes a broken rule.
type report func(rule string, q Query, at time.Duration, detail string)

var checkers = []struct {
	promise string
	check   func(*oracle, report)
}{
	{"Faithful", checkFaithful}, {"Whole", checkWhole}, {"Resumable", checkResumable}, {"Forward", checkForward},
	{"Own writes", checkOwnWrites}, {"Autonomous", checkAutonomous}, {"Convergent", checkConvergent}, {"Isolated", checkIsolated},
	{"Bounded", checkBounded}, {"Thrifty", checkThrifty}, {"Honest", checkHonest},
}

// Check returns one violation for each rule that a history breaks.
func Check(h *History) (found []Violation) {
	o := newOracle(h)
	for _, checker := range checkers {
		checker.check(o, func(rule string, q Query, at time.Duration, detail string) {
			if !slices.ContainsFunc(found, func(v Violation) bool { return v.Rule == rule }) {
				found = append(found, Violation{checker.promise, rule, detail, q, at})
			}
		})
	}
	return found
}
