package metaserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/header"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// callersOwn are the headers that ask for an answer in a form which only the caller can read.
var callersOwn = []string{
	"Accept-Encoding", "If-Range", "Range", "Sec-Websocket-Extensions", "Sec-Websocket-Key", header.Protocols, "Sec-Websocket-Version",
}

// asSent is the call as the apiserver would have got it directly, without a body.
func (c *call) asSent() *source.Request {
	return &source.Request{
		Request: protocol.Request{
			Method: c.r.Method, URI: c.r.URL.RequestURI(), Header: header.ForApiserver(c.r.Header), Upgrade: header.Upgrade(c.r.Header),
			Token: c.credential.Token, AsNode: c.credential.AsNode, Kubelet: c.credential.Kubelet,
		},
		Client: "token " + c.credential.Token,
	}
}

// request is the call for an answer that the node can read: whole, not compressed, and over HTTP.
func (c *call) request() *source.Request {
	request := c.asSent()
	if request.Upgrade != "" {
		request.Upgrade, request.Upgrading = "", c.asSent()
	}
	for _, name := range callersOwn {
		delete(request.Header, name)
	}
	return request
}

// forward has the apiserver answer. If it cannot be reached, the error is
// otherwise, where that is given.
func (c *call) forward(otherwise error) error { return c.forwardWith(c.relay, otherwise) }

// forwardWith is forward with another way to pass the answer on.
func (c *call) forwardWith(relay func(*source.Response), otherwise error) error {
	// The request may have come in an outage that has just ended.
	if err := c.exchange(); err != nil {
		return cmp.Or(otherwise, err)
	}
	request := c.asSent()
	metered := &meteredBody{ReadCloser: c.r.Body, total: &c.bodyBytes, limit: maxBodies}
	if c.credential.Kubelet {
		metered.total, metered.limit = &c.kubeletBodyBytes, maxKubeletBodies
	}
	// All unknown tokens count as one.
	if c.Gate.Stranger(c.credential) {
		metered.total, metered.limit, request.Client = &c.strangerBodyBytes, maxStrangerBodies, "stranger"
		request.Turn = func(ctx context.Context) (func(), error) {
			return c.Gate.StrangersTurn(ctx, headerSize(c.r)+len(request.Body))
		}
	}
	defer metered.release()
	if err := c.addBody(request, metered); err != nil {
		return err
	}
	response, err := c.Upstream.Send(c.ctx(), request)
	if err != nil {
		return c.unanswered(err, otherwise)
	}
	defer response.Close()
	relay(response)
	return nil
}

// unanswered is the error for a request that was to be forwarded.
func (c *call) unanswered(err, otherwise error) error {
	_, sent := errors.AsType[uplink.SentError](err)
	switch {
	case errors.Is(err, source.ErrBusy) || errors.Is(err, uplink.ErrOldCloud):
		return err
	case errors.Is(err, errBadBody):
		return apierrors.NewBadRequest(err.Error())
	case otherwise != nil || c.r.Method == http.MethodGet || c.r.Method == http.MethodHead:
		return cmp.Or(otherwise, err)
	case sent:
		return apierrors.NewServiceUnavailable(fmt.Sprintf("the outcome of this request is unknown: metarelay sent it, but %v", err))
	case errors.Is(err, uplink.ErrOffline) || errors.Is(err, uplink.ErrClusterDown):
		return apierrors.NewServiceUnavailable(fmt.Sprintf("metarelay did not send this request, and will not: %v", err))
	}
	return err
}

// relay passes an answer on as it comes.
func (c *call) relay(response *source.Response) {
	if response.Status == http.StatusSwitchingProtocols {
		c.tunnel(response)
		return
	}
	c.adoptHeader(response.Response)
	c.closeIfUploading()
	c.w.WriteHeader(response.Status)
	client := patientWriter{c.w}
	// A stream's client waits for the head, and its first part may be long in coming.
	if c.w.Header().Get("Content-Length") == "" && client.flush() != nil {
		return
	}
	for buffer := make([]byte, 32<<10); ; {
		n, err := response.Body.Read(buffer)
		if _, gone := client.Write(buffer[:n]); gone != nil {
			return
		}
		if errors.Is(err, io.EOF) {
			break
		}
		if client.flush() != nil {
			return
		}
		if err != nil {
			abort()
		}
	}
	for name, values := range response.Trailer() {
		c.w.Header()[http.TrailerPrefix+name] = values
	}
}

// abort breaks an answer off. A clean end would pass a part off as the whole. The server takes this panic for "close the stream".
func abort() { panic(http.ErrAbortHandler) }

func (c *call) adoptHeader(response *protocol.Response) {
	c.answers.WithLabelValues("apiserver").Inc()
	own := c.w.Header()
	clear(own)
	// Without the entry, the server would guess a type for an answer that has none.
	own["Content-Type"] = nil
	maps.Copy(own, header.EndToEnd(response.Header))
	if announced := response.Header["Trailer"]; announced != nil {
		own["Trailer"] = announced
	}
}
