// Package api is a plain HTTP client of the Kubernetes API. It hides nothing that
// a server does, so that two servers' answers can be compared.
package api

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

const requestTimeout = 90 * time.Second

// Client calls one server as one caller.
type Client struct {
	URL, Token string
	Header     http.Header
	HTTP       *http.Client
}

// New returns a client that trusts any certificate, as all servers here are the test's own.
func New(url, token string) Client {
	return Client{URL: url, Token: token, HTTP: &http.Client{
		Transport:     &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, ForceAttemptHTTP2: true, DisableCompression: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// As returns the client with another token.
func (c Client) As(token string) Client {
	c.Token = token
	return c
}

// With returns the client with one more header.
func (c Client) With(name, value string) Client {
	if c.Header = c.Header.Clone(); c.Header == nil {
		c.Header = http.Header{}
	}
	c.Header.Set(name, value)
	return c
}

// Config returns the same server and caller for client-go.
func (c Client) Config() *rest.Config {
	return &rest.Config{Host: c.URL, BearerToken: c.Token, TLSClientConfig: rest.TLSClientConfig{Insecure: true}, QPS: -1}
}

// WriteKubeconfig writes the same server and caller as a file. With a CA file, certificates are checked.
func (c Client) WriteKubeconfig(path, caFile string) error {
	return clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"default": {Server: c.URL, CertificateAuthority: caFile, InsecureSkipTLSVerify: caFile == ""}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"default": {Token: c.Token}},
		Contexts:       map[string]*clientcmdapi.Context{"default": {Cluster: "default", AuthInfo: "default"}},
		CurrentContext: "default",
	}, path)
}

// Answer is a whole response. If none came, Code is 0 and Body says why.
type Answer struct {
	Code   int
	Header http.Header
	Body   []byte
	Took   time.Duration
}

// OK says whether the status is a success.
func (a Answer) OK() bool { return a.Code/100 == 2 }

// Err is nil for a success.
func (a Answer) Err() error {
	if a.OK() {
		return nil
	}
	return fmt.Errorf("%s", a)
}

func (a Answer) String() string { return fmt.Sprintf("%d %.600s", a.Code, a.Body) }

// Get reads a path in the body.
func (a Answer) Get(path string) gjson.Result { return gjson.GetBytes(a.Body, path) }

// Version is the resourceVersion of the object or the list.
func (a Answer) Version() uint64 { return VersionOf(gjson.ParseBytes(a.Body)) }

// VersionOf returns an object's resourceVersion.
func VersionOf(object gjson.Result) uint64 { return object.Get("metadata.resourceVersion").Uint() }

// Open sends a request and returns the response unread.
func (c Client) Open(ctx context.Context, method, uri, body string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.URL+uri, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	} else if body != "" {
		request.Header.Set("Content-Type", "application/json")
	}
	for name, values := range c.Header {
		request.Header[name] = values
	}
	request.Host = cmp.Or(c.Header.Get("Host"), request.Host)
	if c.Token != "" {
		request.Header.Set("Authorization", "Bearer "+c.Token)
	}
	return c.HTTP.Do(request)
}

// Do sends a request. A patch is a merge patch unless a header says otherwise.
func (c Client) Do(ctx context.Context, method, uri, body string) Answer {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	began := time.Now()
	response, err := c.Open(ctx, method, uri, body)
	if err != nil {
		return Answer{Body: []byte(err.Error())}
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return Answer{Body: []byte(err.Error())}
	}
	return Answer{response.StatusCode, response.Header, text, time.Since(began)}
}

// Get is Do for a GET.
func (c Client) Get(ctx context.Context, uri string) Answer {
	return c.Do(ctx, http.MethodGet, uri, "")
}

// Metric sums the samples of /metrics whose line has all the given parts, the first at its start.
func (c Client) Metric(ctx context.Context, name string, parts ...string) (sum float64) {
lines:
	for line := range bytes.Lines(c.Get(ctx, "/metrics").Body) {
		rest, ok := strings.CutPrefix(string(line), name)
		if !ok || rest[0] != ' ' && rest[0] != '{' {
			continue
		}
		for _, part := range parts {
			if !strings.Contains(rest, part) {
				continue lines
			}
		}
		value, _ := strconv.ParseFloat(strings.TrimSpace(rest[strings.LastIndexByte(rest, ' '):]), 64) // the format is fixed
		sum += value
	}
	return sum
}

// Query adds parameters to a URI that may have some.
func Query(uri string, format string, args ...any) string {
	separator := "?"
	if strings.Contains(uri, "?") {
		separator = "&"
	}
	return uri + separator + fmt.Sprintf(format, args...)
}
