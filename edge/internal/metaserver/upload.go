package metaserver

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxBody is the apiserver's own limit for what it stores. Up to that, a body travels with its request and costs no round trip.
	maxBody     = 3 << 20
	bodyTimeout = time.Minute
	// uploadGrace is how long a client that is still sending has to see its answer, before its connection is closed.
	uploadGrace = 500 * time.Millisecond
)

var errBadBody = errors.New("cannot read the request's body")

// addBody gives a request the call's body, whole or as a stream. metered reads what is to be held in memory.
func (c *call) addBody(request *source.Request, metered io.Reader) error {
	if c.r.ContentLength == 0 {
		return nil
	}
	if err := c.Uplink.AwaitStart(c.ctx()); err != nil {
		return err
	}
	// Offline, a stream fails as a whole body would, and without being read.
	link, _ := c.Uplink.State()
	streams := request.Upgrade == "" && (link.Tunnels || !link.Online())
	if streams && c.bodyIsStream() {
		c.beginUpload(request, c.r.Body)
		return nil
	}
	start, err := c.readBody(metered)
	switch {
	case err != nil:
		return err
	case len(start) <= maxBody:
		request.Body = start
	case streams:
		c.beginUpload(request, io.MultiReader(bytes.NewReader(start), c.r.Body))
	default:
		return apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("limit is %d", maxBody))
	}
	return nil
}

// bodyIsStream says whether a body is too large to hold, or its client may want to hear something before it has sent all.
func (c *call) bodyIsStream() bool {
	stored := c.info.IsResourceRequest && (c.info.Subresource == "" || c.info.Subresource == "status")
	return c.r.ContentLength > maxBody || c.r.Header.Get("Expect") != "" || !stored && (c.r.ContentLength < 0 || c.r.ContentLength > protocol.BodyWindow)
}

// readBody returns the body or, of one that is larger than maxBody, a byte more than that.
func (c *call) readBody(from io.Reader) ([]byte, error) {
	control := http.NewResponseController(c.w)
	_ = control.SetReadDeadline(time.Now().Add(bodyTimeout)) // both HTTP versions have it
	body, err := io.ReadAll(io.LimitReader(from, maxBody+1))
	if protocol.TooMany.Is(err) {
		return nil, err
	}
	if err != nil {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("%v: %v", errBadBody, err))
	}
	return body, control.SetReadDeadline(time.Time{})
}

// peekBody returns the start of the body, up to a byte more than limit, and leaves all of it to be read.
func (c *call) peekBody(limit int64) ([]byte, error) {
	body, err := c.readBody(io.LimitReader(c.r.Body, limit+1))
	if err != nil {
		return nil, err
	}
	c.r = c.r.WithContext(c.ctx())
	c.r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(body), c.r.Body))
	return body, nil
}

func (c *call) beginUpload(request *source.Request, body io.Reader) {
	// The answer may begin before the body has ended.
	_ = http.NewResponseController(c.w).EnableFullDuplex() // both HTTP versions have it
	c.upload = &upload{body: body}
	request.More, request.Length, request.Upload = true, max(c.r.ContentLength, 0), c.upload
}

// closeIfUploading comes before an answer's head. HTTP/1 has no way to go on after a body that was not read to its end.
func (c *call) closeIfUploading() {
	if c.upload != nil && !c.upload.complete.Load() && c.r.ProtoMajor == 1 {
		c.w.Header().Set("Connection", "close")
	}
}

// endUpload returns when the request's body is no longer read, as the server demands of a handler.
func (c *call) endUpload() {
	if c.upload == nil || c.upload.complete.Load() {
		return
	}
	deadline := time.Now()
	if c.r.ProtoMajor == 1 {
		deadline = deadline.Add(uploadGrace)
	}
	control := http.NewResponseController(c.w)
	_ = control.Flush()                   // the client may have gone
	_ = control.SetReadDeadline(deadline) // both HTTP versions have it
	c.upload.end()
}

// upload is a request's body that another goroutine reads while the handler answers.
type upload struct {
	complete atomic.Bool

	// mu is held during a read.
	mu sync.Mutex
	// body is nil once the handler is done.
	body io.Reader
}

func (u *upload) Read(into []byte) (int, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.body == nil {
		return 0, http.ErrBodyReadAfterClose
	}
	n, err := u.body.Read(into)
	if errors.Is(err, io.EOF) {
		u.complete.Store(true)
	} else if err != nil {
		err = fmt.Errorf("%w: %w", errBadBody, err)
	}
	return n, err
}

func (u *upload) end() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.body = nil
}
