package metaserver

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/edge/internal/store"
)

// continuation is the apiserver's own continue token, so either can serve the next page.
type continuation struct {
	APIVersion string `json:"v"`
	Version    int64  `json:"rv"`
	// Start is a key, without the namespace if the list is of one.
	Start string `json:"start"`
}

const continuationVersion = "meta.k8s.io/v1"

// paging says which state a list is of, and which part of it.
func (r *read) paging(asked *source.Read) error {
	options := &r.options
	// Like the apiserver's cache, version 0 gives everything at once.
	if options.ResourceVersion != "0" || options.Continue != "" {
		asked.Limit = options.Limit
	}
	if options.Continue == "" {
		match := options.ResourceVersionMatch
		asked.Exact = r.version != 0 && (match == metav1.ResourceVersionMatchExact || match == "" && options.Limit > 0)
		return nil
	}
	if r.version != 0 {
		return apierrors.NewBadRequest("specifying resource version is not allowed when using continue")
	}
	token, err := r.continuation()
	asked.Start, asked.Latest = token.Start, false
	// A negative version is the apiserver's offer to go on from the present.
	if token.Version > 0 {
		asked.Version, asked.Exact = uint64(token.Version), true
	}
	return err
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

func (r *read) list(answer *source.Answer, format *render.Format) error {
	objects := answer.Objects
	list := render.List{Meta: metav1.ListMeta{ResourceVersion: strconv.FormatUint(objects.Version, 10)}, Empty: objects.Count == 0}
	if objects.Next != "" {
		token, err := json.Marshal(continuation{continuationVersion, int64(objects.Version), objects.Next}) //nolint:gosec // etcd's versions are signed
		if err != nil {
			return err
		}
		list.Meta.Continue = base64.RawURLEncoding.EncodeToString(token)
	}
	if objects.Remaining > 0 {
		list.Meta.RemainingItemCount = &objects.Remaining
	}
	list.Each = func(visit func(render.Object) error) error {
		// One variable for all spares each item an allocation.
		var item source.Item
		var room store.Room
		var err error
		for item, err = range objects.All {
			if err == nil {
				item.Borrow(&room)
				err = visit(&item)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	return r.stream(answer, format, func(out render.Out) error { return format.WriteList(out, list) })
}
