package metaserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxBody is the apiserver's own limit.
	maxBody     = 3 << 20
	bodyTimeout = time.Minute
)

// request is the call as the apiserver will get it, without a body.
func (c *call) request() *protocol.Request {
	request := &protocol.Request{Method: c.r.Method, URI: c.r.URL.RequestURI(), Header: map[string][]string{}, Token: c.credential.Token, AsNode: c.credential.AsNode}
	for name, values := range c.r.Header {
		if protocol.Forwarded(name) {
			request.Header[name] = values
		}
	}
	return request
}

// forward has the apiserver answer. If it cannot be reached, the error is
// otherwise, where that is given.
func (c *call) forward(otherwise error) error {
	request := c.request()
	metered, client := &meteredBody{ReadCloser: c.r.Body, total: &c.bodyBytes, limit: maxBodies}, "token "+c.credential.Token
	stranger := c.Gate.Stranger(c.credential)
	if stranger {
		metered.total, metered.limit, client = &c.strangerBodyBytes, maxStrangerBodies, "stranger"
	}
	defer metered.release()
	var err error
	if request.Body, err = c.body(metered); err != nil {
		return err
	}
	release, err := c.forwards.Take(client)
	if err != nil {
		return err
	}
	defer release()
	response, err := c.roundTrip(request, stranger)
	if err == nil {
		return c.relay(response)
	}
	_, sent := errors.AsType[uplink.SentError](err)
	switch {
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

func (c *call) roundTrip(request *protocol.Request, stranger bool) (*uplink.Response, error) {
	if stranger {
		done, err := c.Gate.StrangersTurn(c.ctx(), headerSize(c.r)+len(request.Body))
		if err != nil {
			return nil, err
		}
		defer done()
	}
	return c.Uplink.RoundTrip(c.ctx(), c.ctx(), request)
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
func (c *call) relay(response *uplink.Response) error {
	defer response.Close()
	if len(response.Written) > 0 {
		// The marks must be made even if the caller leaves: it may have seen enough to read on.
		if err := c.Views.Written(context.WithoutCancel(c.ctx()), response.Written); err != nil {
			return apierrors.NewServiceUnavailable(fmt.Sprintf("the apiserver answered %d to this write, but metarelay cannot record that: %v", response.Status, err))
		}
	}
	c.adoptHeader(response.Response)
	c.w.WriteHeader(response.Status)
	client := patientWriter{c.w}
	streams := c.w.Header().Get("Content-Length") == ""
	for buffer := make([]byte, 32<<10); !streams || client.flush() == nil; {
		n, err := response.Read(buffer)
		if _, gone := client.Write(buffer[:n]); gone != nil || errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			// A clean end would pass a part off as the whole. The server takes this for "close the stream".
			panic(http.ErrAbortHandler)
		}
	}
	return nil
}

// fetch makes a request of the node's own as the caller, and returns all of the answer or nothing.
func (c *call) fetch(ctx context.Context, request *protocol.Request, patience time.Duration) (*protocol.Response, []byte, error) {
	head, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	guarded, done := c.Uplink.Guard(ctx, 0)
	defer done()
	response, err := c.Uplink.RoundTrip(guarded, head, request)
	if err != nil {
		return nil, nil, err
	}
	defer response.Close()
	body, err := io.ReadAll(http.MaxBytesReader(nil, io.NopCloser(response), 2*protocol.MaxDownstream))
	if err == nil && response.Status >= http.StatusInternalServerError {
		err = fmt.Errorf("the apiserver answered %d", response.Status)
	}
	return response.Response, body, err
}

// preferRemote answers with the apiserver's word if that comes promptly, and says whether it did.
func (c *call) preferRemote(patience time.Duration) bool {
	response, body, err := c.fetch(c.ctx(), c.request(), patience)
	if err != nil {
		return false
	}
	c.passOn(response, body)
	return true
}

func (c *call) passOn(response *protocol.Response, body []byte) {
	c.adoptHeader(response)
	c.w.Header().Del("Content-Length")
	c.respond(response.Status, c.w.Header().Get("Content-Type"), [][]byte{body})
}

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
