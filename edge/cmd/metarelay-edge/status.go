package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strconv"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/edge/internal/status"
	"github.com/metarelay/metarelay/internal/command"
)

func newStatusCommand(config *edge.Config) *cobra.Command {
	return command.Report(&cobra.Command{Use: "status", Short: "Show the link, what it has cost, and the views of the metarelay-edge that runs here"},
		func(ctx context.Context) (status.Report, error) { return status.Fetch(ctx, config.AdminListen) }, printStatus)
}

// readable keeps one long selector from making every row wrap. The JSON has it whole.
func readable(scope string) string {
	if plain, err := url.QueryUnescape(scope); err == nil {
		scope = plain
	}
	return shortened(scope)
}

func shortened(text string) string {
	const width = 100
	if runes := []rune(text); len(runes) > width {
		return string(runes[:width-1]) + "…"
	}
	return text
}

func printStatus(to io.Writer, r status.Report) error {
	head := [][]string{{"Node:", r.Node}, {"Version:", r.Version}, {"Link:", "up, to " + r.Link.Address}}
	if !r.Link.Up {
		heard := "never"
		if !r.Link.LastHeard.IsZero() {
			heard = command.Age(r.Link.LastHeard) + " ago"
		}
		head[2][1] = "down, to " + r.Link.Address
		head = append(head, []string{"Last heard:", heard}, []string{"Cause:", r.Link.Problem}, []string{"What to do:", r.Link.Advice})
	}
	if r.Usage != nil {
		head = append(head, []string{"Link use:", fmt.Sprintf("%s today, %s this month (UTC)", bytesOf(r.Usage.Today.Bytes), bytesOf(r.Usage.Month.Bytes))})
	}
	if r.Store != "" {
		head = append(head, []string{"Store:", r.Store})
	}
	views := [][]string{{"VIEW", "STATE", "OBJECTS", "SIZE", "AGE", "READERS", "PROBLEM"}}
	for _, v := range r.Views {
		size := resource.NewQuantity((v.Bytes+1023)/1024*1024, resource.BinarySI)
		scope := readable(v.Scope)
		if v.Metadata {
			scope += " (metadata)"
		}
		views = append(views, []string{scope, v.State, strconv.Itoa(v.Objects), size.String(), command.Age(v.CurrentAt), strconv.Itoa(v.Readers), cmp.Or(v.Problem, "-")})
	}
	return command.PrintTable(to, slices.Concat(head, [][]string{nil}, views, usageRows(r.Usage)))
}
