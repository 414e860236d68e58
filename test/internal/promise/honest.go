package promise

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"time"
)

const (
	// An answer may be mayTrail behind without a warning, and its age understated by mayUnderstate.
	mayTrail, mayUnderstate = 30 * time.Second, 10 * time.Second
	// noticeTime is how long a node may take to notice a closed link.
	noticeTime = 2 * time.Second
	// sampleTime is how long after a sample a read still tells what the node had then.
	sampleTime = 5 * time.Second
)

var warnedAge = regexp.MustCompile(`^299 - "metarelay is .*: this answer may be stale \((?:(\S+) old|of unknown age)\)"$`)

// age returns what a warning says of an answer's age, and false if there is no such warning.
func (r Read) age() (time.Duration, bool) {
	match := warnedAge.FindStringSubmatch(r.Warning)
	if match == nil {
		return 0, false
	}
	if match[1] == "" {
		return math.MaxInt64, true
	}
	age, err := time.ParseDuration(match[1])
	return age, err == nil
}

// checkHonest: an old answer says so, and neither it nor the metrics make it much younger than it is.
func checkHonest(o *oracle, broken report) {
	for _, r := range o.Reads {
		if !r.Answered() {
			continue
		}
		lacks := o.timeline(r.Query).lastTrue(r)
		behind := max(r.Start-lacks.ended.End, 0)
		detail := func() string {
			return fmt.Sprintf("got %s, which lacks the change at %d, made %s before", r.outcome(), lacks.until, behind.Round(time.Millisecond))
		}
		switch age, warned := r.age(); {
		case warned && behind-mayUnderstate > age:
			broken("a warning understates an answer's age", r.Query, r.End, detail())
		case !warned && behind > mayTrail:
			broken("an old answer has no warning", r.Query, r.End, detail())
		case !warned && o.offline(r):
			broken("an offline answer has no warning", r.Query, r.End, r.outcome())
		case behind > 0 && o.Nodes[r.Node].ConsistentReads && !r.Streamed && o.calm(r.Span):
			broken("a consistent read is not current", r.Query, r.End, detail())
		}
		if behind > mayTrail {
			o.checkLag(r, lacks.ended.End, broken)
		}
	}
}

func (o *oracle) offline(r Read) bool {
	return slices.ContainsFunc(o.Faults, func(f Fault) bool {
		return f.Effect == CutsLink && f.contains(Span{r.Start - noticeTime, r.End}) && f.Node == r.Node
	})
}

// checkLag compares the metric with a watched view that a read has shown to be stale since a time.
func (o *oracle) checkLag(r Read, since time.Duration, broken report) {
	for _, s := range o.Samples {
		if s.Node != r.Node || s.End > r.Start || s.End < r.Start-sampleTime || o.tight(r.Node) {
			continue
		}
		if behind := s.Start - since; behind > mayTrail && behind-mayUnderstate > s.Lag && o.watched(r.Query, Span{s.Start, r.End}) {
			broken("the metric understates a view's age", r.Query, s.End, fmt.Sprintf("it says %s, and the view lacked a change made %s before", s.Lag, behind.Round(time.Millisecond)))
		}
	}
}
