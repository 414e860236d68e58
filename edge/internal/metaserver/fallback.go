package metaserver

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/metarelay/metarelay/edge/internal/offline"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxSmallAnswer is far above the issuer's documents and the answers to reviews.
	maxSmallAnswer = 256 << 10
	// noticeWait is how long the cloud may take, after a request has failed, to say that the apiserver is down.
	noticeWait = 3 * time.Second
)

// forwardReadable is forwardWith for an answer that the node reads too, which must not come compressed. It gives up when ctx ends.
func (c *call) forwardReadable(ctx context.Context, relay func(*source.Response)) error {
	original := c.r
	defer func() { c.r = original }()
	c.r = original.Clone(ctx)
	c.r.Header.Del("Accept-Encoding")
	return c.forwardWith(relay, nil)
}

// readAhead returns the body of an answer, which is nil if there is no room for it. The answer can still be relayed.
func (c *call) readAhead(response *source.Response, limit int64) (body []byte, release func(), broken error) {
	metered := &meteredBody{ReadCloser: io.NopCloser(response.Body), total: &c.bodyBytes, limit: maxBodies}
	body, err := io.ReadAll(io.LimitReader(metered, limit))
	response.Body = io.MultiReader(bytes.NewReader(body), response.Body)
	switch {
	case protocol.TooMany.Is(err) || int64(len(body)) == limit:
		return nil, metered.release, nil
	case err != nil:
		return nil, metered.release, err
	}
	return body, metered.release, nil
}

// forwardOrAnswer is for a request without effects that the node can answer in an outage, also in one that
// begins while the apiserver has the request. learn sees the apiserver's answer before the caller does.
func (c *call) forwardOrAnswer(learn func(response *source.Response, body []byte), answer func(outage error) error) error {
	if outage := c.Gate.Outage(); outage != nil {
		return answer(outage)
	}
	online, done := c.Gate.UntilOutage(c.ctx())
	defer done()
	err := c.forwardWhole(online, learn)
	if err == nil || statusOf(err).Code != http.StatusServiceUnavailable && online.Err() == nil {
		return err
	}
	select {
	case <-online.Done():
	case <-time.After(noticeWait):
	}
	if outage := c.Gate.Outage(); outage != nil {
		return answer(outage)
	}
	return err
}

// forwardWhole has sent the caller nothing if it fails.
func (c *call) forwardWhole(ctx context.Context, learn func(*source.Response, []byte)) error {
	var broken error
	err := c.forwardReadable(ctx, func(response *source.Response) {
		body, release, err := c.readAhead(response, maxSmallAnswer)
		defer release()
		if broken = err; broken != nil {
			return
		}
		if body != nil {
			learn(response, body)
		}
		c.relay(response)
	})
	return errors.Join(err, broken)
}

// offlineCaller returns the caller by the offline rules, or the refusal of its token.
func (c *call) offlineCaller(outage error) (*offline.Caller, error) {
	caller := c.Gate.OfflineCaller(c.credential)
	if caller == nil {
		return nil, apierrors.NewUnauthorized("Unauthorized: metarelay does not know this token and cannot ask: " + outage.Error())
	}
	c.user = caller.User.Username
	return caller, nil
}
