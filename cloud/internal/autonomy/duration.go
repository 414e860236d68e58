package autonomy

import (
	"errors"
	"math"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

var errNoDuration = errors.New("it is no duration such as 90m, 720h or 30d")

// parseDuration reads Go's durations, with whole days before them if need be.
func parseDuration(text string) (time.Duration, error) {
	days, rest, hasDays := strings.Cut(strings.TrimSpace(text), "d")
	switch {
	case !hasDays:
		days, rest = "0", days
	case rest == "":
		rest = "0"
	}
	count, badDays := strconv.ParseInt(days, 10, 64)
	duration, badRest := time.ParseDuration(rest)
	if badDays != nil || badRest != nil || count < 0 || duration < 0 {
		return 0, errNoDuration
	}
	if count > int64((math.MaxInt64-duration)/day) {
		return 0, errors.New("it is longer than 292 years")
	}
	return time.Duration(count)*day + duration, nil
}
