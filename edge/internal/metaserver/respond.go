package metaserver

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// stallTimeout is how long a client may take nothing before it is dropped.
	stallTimeout = 2 * time.Minute
	// gzipFrom is the apiserver's threshold.
	gzipFrom = 128 << 10
	// gzipsAtOnce bounds the answers that are being compressed, as each takes a megabyte. The others go as they are.
	gzipsAtOnce = 4
	// gatherFrom is the size from which fewer writes gain more than their wait loses.
	gatherFrom = 1 << 20
)

func status(code int32, reason metav1.StatusReason, message string) *apierrors.StatusError {
	return &apierrors.StatusError{ErrStatus: metav1.Status{Status: metav1.StatusFailure, Code: code, Reason: reason, Message: message}}
}

func noSuchResource() *apierrors.StatusError {
	missing := status(http.StatusNotFound, metav1.StatusReasonNotFound, "the server could not find the requested resource")
	missing.ErrStatus.Details = &metav1.StatusDetails{}
	return missing
}

// statusOf turns any error into a Status. None has Retry-After with a 5xx, which would make clients sit out ten tries.
func statusOf(err error) metav1.Status {
	known, ok := errors.AsType[*apierrors.StatusError](err)
	switch {
	case ok:
	case protocol.NotFound.Is(err):
		known = noSuchResource()
	case protocol.CloudForbidden.Is(err) || protocol.EndsGrant(err):
		known = status(http.StatusForbidden, metav1.StatusReasonForbidden, err.Error())
	case protocol.TooMany.Is(err):
		known = apierrors.NewTooManyRequests(err.Error(), 1)
	case protocol.Unsupported.Is(err):
		known = apierrors.NewBadRequest(err.Error())
	case errors.Is(err, uplink.ErrOldCloud):
		known = status(http.StatusNotImplemented, metav1.StatusReasonMethodNotAllowed, err.Error())
	case errors.Is(err, protocol.ErrTooLarge):
		known = apierrors.NewRequestEntityTooLargeError(err.Error())
	case errors.Is(err, snapshot.ErrExpired) || errors.Is(err, store.ErrGone):
		known = apierrors.NewResourceExpired("too old resource version: " + err.Error())
	default:
		known = apierrors.NewServiceUnavailable("metarelay cannot answer this: " + err.Error())
	}
	result := known.Status()
	result.Kind, result.APIVersion = "Status", "v1"
	return result
}

func statusJSON(s metav1.Status) []byte {
	text, _ := json.Marshal(s) //nolint:errchkjson // plain fields only
	return text
}

// fail answers with a Status.
func (c *call) fail(err error) {
	if c.ctx().Err() != nil {
		// Returning in silence would be a 200 for a client that is still there while the node stops.
		err = errors.New("the request was cancelled, or the node is stopping")
	}
	s := statusOf(err)
	c.noteRefusal(int(s.Code), s.Message)
	if s.Details != nil && s.Details.RetryAfterSeconds > 0 {
		c.w.Header().Set("Retry-After", strconv.Itoa(int(s.Details.RetryAfterSeconds)))
	}
	c.closeIfUploading()
	format := render.Plain(c.r, "")
	body, err := format.Document(statusJSON(s))
	if err != nil {
		http.Error(c.w, s.Message, int(s.Code))
		return
	}
	c.respond(int(s.Code), format.ContentType(), body)
}

func (c *call) noteRefusal(code int, reason string) {
	c.refusals.WithLabelValues(strconv.Itoa(code)).Inc()
	verbosity := klog.Level(2)
	if code == http.StatusUnauthorized || code == http.StatusForbidden || code == http.StatusTooManyRequests || code == http.StatusRequestEntityTooLarge {
		verbosity = c.refusalLog.level()
	}
	klog.V(verbosity).InfoS("Refused a request", "user", c.user, "address", c.r.RemoteAddr, "method", c.r.Method, "path", c.r.URL.Path, "code", code, "reason", reason)
}

// warnStale adds the Warning of an answer that may trail the cluster.
func (c *call) warnStale(currentAt time.Time) {
	age := "of unknown age"
	if time.Since(currentAt) >= 0 && currentAt.Unix() > 0 {
		age = catalog.Since(currentAt).String() + " old"
	}
	why := "catching up with the cluster"
	if !c.Uplink.Online() {
		why = "offline"
	}
	// A client's cache would repeat the warning when the link is long back.
	c.w.Header().Set("Cache-Control", "no-store")
	c.w.Header().Add("Warning", fmt.Sprintf(`299 - "metarelay is %s: this answer may be stale (%s)"`, why, age))
}

func (c *call) respond(code int, contentType string, body render.Pieces) {
	to, end := c.beginAnswer(code, contentType, body.Len(), true)
	defer end()
	for _, piece := range body {
		if _, err := to.Write(piece); err != nil {
			return
		}
	}
}

// beginAnswer sends the head of an answer whose size is exact, or else a guess.
func (c *call) beginAnswer(code int, contentType string, size int, exact bool) (to io.Writer, end func()) {
	header := c.w.Header()
	header.Set("Content-Type", contentType)
	to, end = patientWriter{c.w}, func() {}
	if size > gatherFrom {
		end = serve.Gather(c.ctx())
	}
	if size > gzipFrom && c.gzipPays() && c.compressors.TryAcquire(1) {
		header.Set("Content-Encoding", "gzip")
		header.Add("Vary", "Accept-Encoding")
		packed, _ := gzip.NewWriterLevel(to, gzip.BestSpeed) // the level is valid
		endGathering := end
		to, end = packed, func() {
			_ = packed.Close() // the client has gone
			c.compressors.Release(1)
			endGathering()
		}
	} else if exact {
		header.Set("Content-Length", strconv.Itoa(size))
	}
	c.w.WriteHeader(code)
	return to, end
}

// gzipPays is false for a client on the node itself, where compressing only costs time.
func (c *call) gzipPays() bool {
	if !strings.Contains(c.r.Header.Get("Accept-Encoding"), "gzip") {
		return false
	}
	local, ok := c.ctx().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	return ok && !local.IP.IsLoopback() && !local.IP.IsLinkLocalUnicast()
}

// patientWriter gives up on a client that has stopped reading, which would hold its data for ever.
type patientWriter struct{ w http.ResponseWriter }

func (p patientWriter) Write(data []byte) (int, error) {
	_ = http.NewResponseController(p.w).SetWriteDeadline(time.Now().Add(stallTimeout)) // both HTTP versions have it
	return p.w.Write(data)
}

// flush sends what is written, and lifts the deadline for the quiet that may follow.
func (p patientWriter) flush() error {
	control := http.NewResponseController(p.w)
	if err := control.Flush(); err != nil {
		return err
	}
	return control.SetWriteDeadline(time.Time{})
}
