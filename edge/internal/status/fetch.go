package status

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/metarelay/metarelay/internal/endpoint"
)

const (
	fetchTimeout = 10 * time.Second
	maxReport    = 256 << 20
)

// Fetch asks the edge that runs on this machine, at its --admin-listen.
func Fetch(ctx context.Context, address string) (report Report, err error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return report, fmt.Errorf("--admin-listen: %q is not the HOST:PORT of a running metarelay-edge", address)
	}
	address = endpoint.OnThisMachine(address)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+Path, nil)
	if err != nil {
		return report, err
	}
	request.Host = "localhost"
	// Its own transport ignores the proxy that the node may have for the cloud.
	response, err := (&http.Client{Transport: &http.Transport{}, Timeout: fetchTimeout}).Do(request)
	if err != nil {
		return report, fmt.Errorf("no metarelay-edge answers at %s: start it, or pass its --admin-listen or --config (%w)", address, errors.Unwrap(err))
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK || json.NewDecoder(io.LimitReader(response.Body, maxReport)).Decode(&report) != nil {
		return report, fmt.Errorf("%s answered %d and no status: it must be the --admin-listen of a metarelay-edge on this machine", address, response.StatusCode)
	}
	return report, nil
}
