package source

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/pkg/protocol"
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
	compared := withLaterPages(own.Objects)
	found, err := r.Upstream.compare(ctx, read, compared)
	if err != nil {
		return r.again(ctx, read, ask, own)
	}
	// Of a first page, that says nothing about the next.
	if found.same && compared.Next == "" {
		own.Confirmed, own.Age.Stale = true, false
		return own, nil
	}
	theirs, err := r.overrule(ctx, read, latest(read), found)
	if err != nil {
		return r.again(ctx, read, ask, own)
	}
	own.Close()
	return theirs, nil
}

// withLaterPages widens a first page to its whole list if that is small, since the client will be shown the rest unchecked.
func withLaterPages(page *Objects) *Objects {
	if page.unpaged == nil {
		return page
	}
	list, err := page.unpaged()
	if err != nil || list.Bytes > catalog.SmallView {
		return page
	}
	return list
}

// checkState is check for the state that a watch begins with. It returns nil if the view is to answer.
func (w *relay) checkState(ctx context.Context, leg *Answer) *Answer {
	found, err := w.Upstream.compare(ctx, &w.read, leg.first())
	if err != nil {
		return nil
	}
	if found.same {
		leg.Age.Stale = false
		return nil
	}
	theirs, _ := w.overrule(ctx, &w.read, w.read.Request.asWatch(), found) // the view answers, with its age
	return theirs
}

// overrule returns the apiserver's answer in place of a view's.
func (r *Router) overrule(ctx context.Context, read *Read, request *Request, found comparison) (*Answer, error) {
	theirs, err := answerOf(r.Upstream.begin(ctx, request))
	if err != nil {
		return nil, err
	}
	status := theirs.Response.Status
	if found.same || status >= http.StatusBadRequest && status != http.StatusNotFound {
		return theirs, nil
	}
	if err := r.noteAnswered(ctx, read, theirs); err != nil {
		return nil, err
	}
	return theirs, nil
}

// again replaces an answer that has aged while the apiserver was being asked.
func (r *Router) again(ctx context.Context, read *Read, ask verb, own *Answer) (*Answer, error) {
	defer own.Close()
	return ask(r.Local, ctx, read)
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
	uri.RawQuery = query.Encode()
	request.URI = uri.RequestURI()
	return &request
}

var errTrouble = errors.New("the apiserver is in trouble")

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
		return nil, fmt.Errorf("%w: it answered %d", errTrouble, response.Status)
	}
	return response, nil
}
