package cluster

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

const maxStatus = 64 << 10

// Call is a GET. Without Accept, it asks for JSON.
type Call struct {
	Path   string
	Query  url.Values
	Accept string
}

// Open makes a call once, within the rate limit, and never logs its answer. Any status
// but 200 comes as an API error, whose details have the answer's Retry-After.
func (c *Cluster) Open(ctx context.Context, call Call) (*http.Response, error) {
	if err := c.Config.RateLimiter.Wait(ctx); err != nil {
		return nil, err
	}
	address := c.prober.base.JoinPath(call.Path)
	address.RawQuery = call.Query.Encode()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept", strings.TrimPrefix(call.Accept+","+runtime.ContentTypeJSON, ","))
	response, err := c.prober.client.Do(request)
	if err != nil || response.StatusCode == http.StatusOK {
		return response, err
	}
	defer response.Body.Close()
	return nil, errorOf(response)
}

// Read returns the body, of at most limit bytes, and the header of a short call's answer.
func (c *Cluster) Read(ctx context.Context, call Call, limit int64) ([]byte, http.Header, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	response, err := c.Open(ctx, call)
	if err != nil {
		return nil, nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(http.MaxBytesReader(nil, response.Body, limit))
	return body, response.Header, err
}

// Get is Read for a body of JSON.
func (c *Cluster) Get(ctx context.Context, path string, query url.Values, limit int64) ([]byte, error) {
	body, _, err := c.Read(ctx, Call{Path: path, Query: query}, limit)
	return body, err
}

func errorOf(response *http.Response) error {
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxStatus)) // the code says enough without it
	failure := &apierrors.StatusError{}
	if json.Unmarshal(body, &failure.ErrStatus) != nil || int(failure.ErrStatus.Code) != response.StatusCode {
		failure = apierrors.NewGenericServerResponse(response.StatusCode, http.MethodGet, schema.GroupResource{}, "", strings.TrimSpace(string(body)), 0, true)
	}
	if wait := parseRetryAfter(response.Header.Get("Retry-After")); wait > 0 {
		failure.ErrStatus.Details = &metav1.StatusDetails{RetryAfterSeconds: int32(min(wait, maxRetryAfter) / time.Second)} //nolint:gosec // bounded right here
	}
	return failure
}

func parseRetryAfter(text string) time.Duration {
	if at, err := http.ParseTime(text); err == nil {
		return time.Until(at) + time.Second
	}
	seconds, _ := strconv.ParseInt(text, 10, 32) // no number is no wait
	return time.Duration(seconds) * time.Second
}
