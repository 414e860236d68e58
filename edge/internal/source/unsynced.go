package source

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"time"

	"github.com/metarelay/metarelay/internal/jsonlist"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// What the router does with a view that the cloud cannot keep current, while the apiserver may still answer the caller.
// Where that fails too, the view answers, with its age.

// checkWait is how long the apiserver gets to begin such an answer.
const checkWait = 5 * time.Second

// unsynced returns nil unless that is the state of the view that answers.
func (a *Answer) unsynced() *protocol.Unsynced {
	if a.reader == nil {
		return nil
	}
	return a.reader.Unsynced()
}

// doubts says whether the apiserver should be asked about an answer. One that was listed for this very read is current.
func (r *Router) doubts(answer *Answer, began time.Time) bool {
	if answer.unsynced() == nil {
		return false
	}
	if !answer.Age.CurrentAt.Before(began) {
		answer.Age.Stale = false
		return false
	}
	link, _ := r.Uplink.State()
	return link.Reaches()
}

// check first compares versions, because a forwarded answer that is newer than the view takes that from an outage.
func (r *Router) check(ctx context.Context, read *Read, ask verb, own *Answer) (*Answer, error) {
	whole := own.Objects.Next == ""
	if whole {
		theirs, err := r.Upstream.summarize(ctx, read, own.Objects.Single)
		if err != nil {
			return r.again(ctx, read, ask, own)
		}
		if theirs.sound && theirs.sum == summarize(own.Objects) {
			// A watch from the view's own version might be too old for the apiserver.
			own.Objects.Version = max(own.Objects.Version, theirs.version)
			own.Confirmed, own.Age.Stale = true, false
			return own, nil
		}
	}
	theirs, err := answerOf(r.Upstream.begin(ctx, latest(read)))
	if err == nil && whole && (theirs.Response.Status == http.StatusOK || theirs.Response.Status == http.StatusNotFound) {
		err = r.noteAnswered(ctx, read, theirs)
	}
	if err != nil {
		return r.again(ctx, read, ask, own)
	}
	own.Close()
	return theirs, nil
}

// again replaces an answer that has aged while the apiserver was being asked.
func (r *Router) again(ctx context.Context, read *Read, ask verb, own *Answer) (*Answer, error) {
	defer own.Close()
	return ask(r.onNode(read), ctx, read)
}

// latest is a read's request without its version, since a cache of the apiserver's may be older than the view.
func latest(read *Read) *Request {
	request := *read.Request
	uri, err := url.ParseRequestURI(request.URI)
	if err != nil || read.Latest {
		return &request
	}
	query := uri.Query()
	query.Del("resourceVersion")
	query.Del("resourceVersionMatch")
	if read.Limit == 0 {
		query.Del("limit")
	}
	uri.RawQuery = query.Encode()
	request.URI = uri.RequestURI()
	return &request
}

// summary stands for the keys and versions of some objects.
type summary struct {
	sum     protocol.Digest
	version uint64
	// sound is false if the apiserver has refused the question.
	sound bool
}

func digestOf(key string, version uint64) protocol.Digest {
	return protocol.DigestOf(fmt.Appendf(nil, "%s %d", key, version))
}

func summarize(objects *Objects) (sum protocol.Digest) {
	for item, err := range objects.All {
		if err == nil {
			sum = sum.Plus(digestOf(item.identify()))
		}
	}
	return sum
}

// summarize asks for the metadata of a read's scope, by a get if single is set.
func (u *Upstream) summarize(ctx context.Context, read *Read, single bool) (s summary, err error) {
	request := ownRequest(read, url.Values{})
	request.Header["Accept"] = []string{jsonlist.MetadataList}
	if single {
		request.Header["Accept"] = []string{jsonlist.Metadata}
		request.URI = (&url.URL{Path: path.Join(read.Scope.Path(), read.Scope.Exact(selector.NameField))}).RequestURI()
	}
	guarded, done := u.uplink.Guard(ctx, 0)
	defer done()
	response, err := u.begin(guarded, request)
	if err != nil {
		return s, err
	}
	defer response.Close()
	switch {
	case response.Status != http.StatusOK:
		return summary{sound: single && response.Status == http.StatusNotFound}, nil
	case single:
		object, err := io.ReadAll(io.LimitReader(response.Body, maxMetadata))
		return summary{sum: digestOf(record.Identify(object)), sound: true}, err
	}
	meta, err := jsonlist.Read(response.Body, maxMetadata, func(item json.RawMessage) error {
		s.sum = s.sum.Plus(digestOf(record.Identify(item)))
		return nil
	})
	s.version, _ = record.ParseVersion(meta.ResourceVersion) // 0 raises no version
	s.sound = true
	return s, err
}

// maxMetadata is above what the apiserver allows of annotations, and what managedFields come to.
const maxMetadata = 2 << 20

// begin fails unless the apiserver begins an answer within checkWait, and with something other than its own trouble.
func (u *Upstream) begin(ctx context.Context, request *Request) (*Response, error) {
	head, cancel := context.WithTimeout(ctx, checkWait)
	defer cancel()
	response, err := u.send(ctx, head, request)
	if err != nil {
		return nil, err
	}
	if response.Status >= http.StatusInternalServerError || response.Status == http.StatusTooManyRequests {
		response.Close()
		return nil, fmt.Errorf("the apiserver answered %d", response.Status)
	}
	return response, nil
}

// diverts says whether a watch should get its events from the apiserver, and not wait on its view.
func (w *relay) diverts(leg *Answer) bool {
	link, _ := w.Uplink.State()
	unsynced := leg.unsynced()
	return unsynced != nil && !unsynced.Brief && link.Reaches()
}

// divert keeps the view awake, and goes back to it when the cloud follows it again.
func (w *relay) divert(ctx context.Context, to Sink, leg *Answer) error {
	version, err := leg.state(to)
	if err == nil {
		err = to.Flush()
	}
	if err != nil {
		return err
	}
	w.read.Version, w.read.Initial, w.begun = version, false, true
	return w.fromUpstream(ctx, to, func(uint64) bool { return leg.unsynced() == nil })
}
