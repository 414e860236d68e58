package metaserver

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/edge/internal/view"
	"github.com/metarelay/metarelay/pkg/selector"
)

// continuation is the apiserver's own continue token, so either can serve the next page.
type continuation struct {
	APIVersion string `json:"v"`
	Version    int64  `json:"rv"`
	// Start is a key, without the namespace if the list is of one.
	Start string `json:"start"`
}

const continuationVersion = "meta.k8s.io/v1"

var errExpiredPage = apierrors.NewResourceExpired("The provided continue parameter is too old to display a consistent list result. " +
	"You can start a new list without the continue parameter.")

func (r *read) list() error {
	if r.remote() {
		return nil
	}
	switch {
	case r.options.Continue != "":
		return r.nextPage()
	case r.exact():
		if answered, err := r.reach(); answered {
			return err
		}
		if state, ok := r.reader.StateAt(r.version); ok {
			return r.page(state, "")
		}
		return r.forward(nil)
	}
	if answered, err := r.reach(); answered {
		return err
	}
	return r.page(r.reader.State(), "")
}

func (r *read) exact() bool {
	match := r.options.ResourceVersionMatch
	return r.version != 0 && (match == metav1.ResourceVersionMatchExact || match == "" && r.options.Limit > 0)
}

// pastVersion is the version that the read needs a view's history to reach, or 0.
func (r *read) pastVersion() uint64 {
	if token, err := r.continuation(); err == nil && token.Version > 0 {
		return uint64(token.Version)
	}
	if r.options.Watch && r.options.SendInitialEvents == nil || !r.options.Watch && r.exact() {
		return r.version
	}
	return 0
}

func (r *read) continuation() (token continuation, err error) {
	text, err := base64.RawURLEncoding.DecodeString(r.options.Continue)
	if err == nil {
		err = json.Unmarshal(text, &token)
	}
	if err == nil && (token.APIVersion != continuationVersion || token.Version == 0 || token.Start == "") {
		err = errors.New("it is not one of this server's")
	}
	return token, err
}

// nextPage finds the first page's state again in the view's history.
func (r *read) nextPage() error {
	token, err := r.continuation()
	switch {
	case err != nil:
		return r.forward(apierrors.NewBadRequest("invalid continue token: continue key is not valid: " + err.Error()))
	case r.version != 0:
		return apierrors.NewBadRequest("specifying resource version is not allowed when using continue")
	case token.Version < 0: // the apiserver's offer to go on from the present
		return r.page(r.reader.State(), r.keyPrefix()+strings.TrimPrefix(token.Start, "/"))
	}
	state, ok := r.reader.StateAt(uint64(token.Version))
	if !ok {
		return r.forward(errExpiredPage)
	}
	return r.page(state, r.keyPrefix()+strings.TrimPrefix(token.Start, "/"))
}

// keyPrefix is the part of the keys that the apiserver leaves out of its tokens.
func (r *read) keyPrefix() string {
	if namespace := r.scope.Exact(selector.NamespaceField); namespace != "" && r.reader.Resource.Namespaced {
		return namespace + "/"
	}
	return ""
}

func (r *read) page(state view.State, start string) error {
	items, meta := state.From(start), metav1.ListMeta{ResourceVersion: strconv.FormatUint(state.Version, 10)}
	// Like the apiserver's cache, version 0 gives everything at once.
	if limit := r.options.Limit; limit > 0 && int64(len(items)) > limit && (r.options.ResourceVersion != "0" || r.options.Continue != "") {
		token, err := json.Marshal(continuation{
			continuationVersion, int64(state.Version), strings.TrimPrefix(items[limit-1].Key, r.keyPrefix()) + "\x00", //nolint:gosec // etcd's versions are signed
		})
		if err != nil {
			return err
		}
		meta.Continue = base64.RawURLEncoding.EncodeToString(token)
		if scope := r.scope.Scope(); scope.Labels == "" && scope.Fields == "" {
			meta.RemainingItemCount = new(int64(len(items)) - limit)
		}
		items = items[:limit]
	}
	body, err := r.format.List(items, meta)
	if err != nil {
		return r.forward(apierrors.NewInternalError(err))
	}
	r.begin()
	r.respond(http.StatusOK, r.format.ContentType(), body)
	return nil
}
