package metaserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxBody is the apiserver's own limit.
	maxBody     = 3 << 20
	bodyTimeout = time.Minute
)

// request is the call as the apiserver will get it, without a body.
func (c *call) request() *source.Request {
	request := &source.Request{
		Request: protocol.Request{Method: c.r.Method, URI: c.r.URL.RequestURI(), Header: map[string][]string{}, Token: c.credential.Token, AsNode: c.credential.AsNode},
		Client:  "token " + c.credential.Token,
	}
	for name, values := range c.r.Header {
		if protocol.Forwarded(name) {
			request.Header[name] = values
		}
	}
	return request
}

// forward has the apiserver answer. If it cannot be reached, the error is
// otherwise, where that is given.
func (c *call) forward(otherwise error) error { return c.forwardWith(c.relay, otherwise) }

// forwardWith is forward with another way to pass the answer on.
func (c *call) forwardWith(relay func(*source.Response), otherwise error) error {
	request := c.request()
	metered := &meteredBody{ReadCloser: c.r.Body, total: &c.bodyBytes, limit: maxBodies}
	// All unknown tokens count as one.
	if c.Gate.Stranger(c.credential) {
		metered.total, metered.limit, request.Client = &c.strangerBodyBytes, maxStrangerBodies, "stranger"
		request.Turn = func(ctx context.Context) (func(), error) {
			return c.Gate.StrangersTurn(ctx, headerSize(c.r)+len(request.Body))
		}
	}
	defer metered.release()
	var err error
	if request.Body, err = c.body(metered); err != nil {
		return err
	}
	response, err := c.Upstream.Send(c.ctx(), request)
	if err == nil {
		defer response.Close()
		relay(response)
		return nil
	}
	_, sent := errors.AsType[uplink.SentError](err)
	switch {
	case errors.Is(err, source.ErrBusy):
		return err
	case otherwise != nil:
		return otherwise
	case c.r.Method == http.MethodGet || c.r.Method == http.MethodHead:
		return err
	case sent:
		return apierrors.NewServiceUnavailable(fmt.Sprintf("the outcome of this request is unknown: metarelay sent it, but %v", err))
	case errors.Is(err, uplink.ErrOffline):
		return apierrors.NewServiceUnavailable(fmt.Sprintf("metarelay did not send this request, and will not: %v", err))
	}
	return err
}

func (c *call) body(from io.ReadCloser) ([]byte, error) {
	if c.r.ContentLength == 0 {
		return nil, nil
	}
	control := http.NewResponseController(c.w)
	_ = control.SetReadDeadline(time.Now().Add(bodyTimeout)) // both HTTP versions have it
	body, err := io.ReadAll(http.MaxBytesReader(c.w, from, maxBody))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("limit is %d", maxBody))
	}
	if protocol.TooMany.Is(err) {
		return nil, err
	}
	if err != nil {
		return nil, apierrors.NewBadRequest("cannot read the request's body: " + err.Error())
	}
	return body, control.SetReadDeadline(time.Time{})
}

// relay passes an answer on as it comes.
func (c *call) relay(response *source.Response) {
	c.adoptHeader(response.Response)
	c.w.WriteHeader(response.Status)
	client := patientWriter{c.w}
	streams := c.w.Header().Get("Content-Length") == ""
	for buffer := make([]byte, 32<<10); !streams || client.flush() == nil; {
		n, err := response.Body.Read(buffer)
		if _, gone := client.Write(buffer[:n]); gone != nil || errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			abort()
		}
	}
}

// abort breaks an answer off. A clean end would pass a part off as the whole. The server takes this panic for "close the stream".
func abort() { panic(http.ErrAbortHandler) }

func (c *call) adoptHeader(response *protocol.Response) {
	c.answers.WithLabelValues("apiserver").Inc()
	header := c.w.Header()
	clear(header)
	for name, values := range response.Header {
		if name != "Connection" && name != "Transfer-Encoding" && name != "Keep-Alive" {
			header[name] = values
		}
	}
}
