// Package checklist is what the two programs' `check` commands have in common: their findings, and how those are shown.
package checklist

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/internal/command"
)

// Verdict is how one try went.
type Verdict string

// The verdicts. Only Failed fails the command.
const (
	Passed  Verdict = "ok"
	Warned  Verdict = "warning"
	Failed  Verdict = "failed"
	Skipped Verdict = "skipped"
)

// Finding is the outcome of one try. Its JSON is a public format.
type Finding struct {
	Check   string  `json:"check"`
	Verdict Verdict `json:"verdict"`
	Detail  string  `json:"detail"`
	// Remedy says how to mend a failure or a warning.
	Remedy string `json:"remedy,omitempty"`
}

// List collects findings in order.
type List struct {
	Findings []Finding `json:"findings"`
}

// Pass notes what was found to work.
func (l *List) Pass(check, detail string) { l.add(check, Passed, detail, "") }

// Skip notes why something could not be tried.
func (l *List) Skip(check, why string) { l.add(check, Skipped, why, "") }

// Warn notes a problem that leaves the installation working.
func (l *List) Warn(check, problem, remedy string) { l.add(check, Warned, problem, remedy) }

// Fail notes a problem that does not.
func (l *List) Fail(check, problem, remedy string) { l.add(check, Failed, problem, remedy) }

func (l *List) add(check string, verdict Verdict, detail, remedy string) {
	l.Findings = append(l.Findings, Finding{check, verdict, detail, remedy})
}

// Signers date a certificate back by five minutes, so a clock that is further behind takes a new one for not yet valid.
const fatalSkew, notableSkew = 5 * time.Minute, 30 * time.Second

// CompareClock notes how far this machine's clock is from that of a server which has just answered.
func (l *List) CompareClock(server string, answer http.Header) {
	const remedy = "Turn time synchronisation on, on whichever machine is wrong: `timedatectl set-ntp true`."
	theirs, err := http.ParseTime(answer.Get("Date"))
	skew, direction := time.Since(theirs).Truncate(time.Second), "ahead of"
	if skew < 0 {
		skew, direction = -skew, "behind"
	}
	problem := fmt.Sprintf("this machine's clock is %s %s that of %s", skew, direction, server)
	switch {
	case err != nil:
		l.Skip("clock", server+" has not told its time")
	case skew > fatalSkew:
		l.Fail("clock", problem+", so new certificates and tokens may count as invalid", remedy)
	case skew > notableSkew:
		l.Warn("clock", problem, remedy)
	default:
		l.Pass("clock", "agrees with "+server)
	}
}

// Command returns a `check` that prints what try finds, and fails if anything has.
func Command(short string, try func(context.Context, *List)) *cobra.Command {
	var list List
	cmd := command.Report(&cobra.Command{Use: "check", Short: short}, func(ctx context.Context) (List, error) {
		try(ctx, &list)
		return list, ctx.Err()
	}, printList)
	cmd.PostRunE = func(*cobra.Command, []string) error { return list.failure() }
	return cmd
}

func (l *List) failure() error {
	var failed []string
	for _, f := range l.Findings {
		if f.Verdict == Failed {
			failed = append(failed, f.Check)
		}
	}
	if failed == nil {
		return nil
	}
	return fmt.Errorf("failed: %s", strings.Join(failed, ", "))
}

func printList(to io.Writer, l List) error {
	var rows [][]string
	for _, f := range l.Findings {
		rows = append(rows, []string{string(f.Verdict), f.Check, f.Detail})
		if f.Remedy != "" {
			rows = append(rows, []string{"", "", "To mend it: " + f.Remedy})
		}
	}
	return command.PrintTable(to, rows)
}
