package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/edge/internal/status"
	"github.com/metarelay/metarelay/internal/command"
)

const (
	statusTimeout = 10 * time.Second
	maxStatus     = 256 << 20
)

func newStatusCommand(config *edge.Config) *cobra.Command {
	return command.Report(&cobra.Command{Use: "status", Short: "Show the link and the views of the metarelay-edge that runs here"},
		func(ctx context.Context) (status.Report, error) { return fetchStatus(ctx, config.AdminListen) }, printStatus)
}

func fetchStatus(ctx context.Context, address string) (report status.Report, err error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return report, fmt.Errorf("--admin-listen: %q is not the HOST:PORT of a running metarelay-edge", address)
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		address = net.JoinHostPort("127.0.0.1", port)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+status.Path, nil)
	if err != nil {
		return report, err
	}
	request.Host = "localhost"
	// Its own transport ignores the proxy that the node may have for the cloud.
	response, err := (&http.Client{Transport: &http.Transport{}, Timeout: statusTimeout}).Do(request)
	if err != nil {
		return report, fmt.Errorf("no metarelay-edge answers at %s: start it, or pass its --admin-listen or --config (%w)", address, errors.Unwrap(err))
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK || json.NewDecoder(io.LimitReader(response.Body, maxStatus)).Decode(&report) != nil {
		return report, fmt.Errorf("%s answered %d and no status: it must be the --admin-listen of a metarelay-edge on this machine", address, response.StatusCode)
	}
	return report, nil
}

// readable keeps one long selector from making every row wrap. The JSON has it whole.
func readable(scope string) string {
	const width = 100
	if plain, err := url.QueryUnescape(scope); err == nil {
		scope = plain
	}
	if runes := []rune(scope); len(runes) > width {
		return string(runes[:width-1]) + "…"
	}
	return scope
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
	return command.PrintTable(to, slices.Concat(head, [][]string{nil}, views))
}
