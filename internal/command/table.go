package command

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"
)

// Report makes a command print what get returns, with table or, after -o json, as JSON.
func Report[T any](cmd *cobra.Command, get func(context.Context) (T, error), table func(io.Writer, T) error) *cobra.Command {
	formats := []string{"table", "json"}
	format := cmd.Flags().StringP("output", "o", formats[0], "table or json")
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp)) // the flag exists
	cmd.Args = cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !slices.Contains(formats, *format) {
			return fmt.Errorf("--output: %q is neither table nor json", *format)
		}
		report, err := get(cmd.Context())
		if err != nil {
			return err
		}
		if *format == formats[0] {
			return table(cmd.OutOrStdout(), report)
		}
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		return encoder.Encode(report)
	}
	return cmd
}

// Age is a cell that tells how long ago something was.
func Age(at time.Time) string {
	if at.Unix() <= 0 {
		return "-"
	}
	return duration.HumanDuration(max(time.Since(at), 0))
}

// PrintTable prints rows in columns. A cell is only ever text: it cannot steer the terminal.
func PrintTable(to io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(to, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = Printable(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// Printable turns what is not text into spaces.
func Printable(text string) string {
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text))
}
