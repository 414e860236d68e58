package metaserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/edge/internal/gate"
	"github.com/metarelay/metarelay/edge/internal/overlay"
	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// read is a get, list or watch that has been parsed.
type read struct {
	*call
	scope   *selector.Selector
	options internalversion.ListOptions
	// version is the request's resourceVersion, and 0 for none.
	version uint64
	pass    *gate.Pass
}

func (c *call) read() error {
	r := &read{call: c}
	invalid := r.parse()
	if r.scope == nil {
		return c.forward(invalid)
	}
	// What the apiserver would authorize as something other than the scope is the apiserver's to answer.
	if errors.Is(invalid, errUnknownParameter) || invalid == nil && !r.authorizedAsScope() && r.Uplink.Online() {
		return c.forward(nil)
	}
	var err error
	if r.pass, err = c.authorize(c.info.Verb, r.scope, false); err != nil {
		return err
	}
	if invalid != nil {
		return invalid
	}
	if _, err := r.continuation(); err != nil && c.info.Verb == "list" && r.options.Continue != "" {
		return c.forward(apierrors.NewBadRequest("invalid continue token: continue key is not valid: " + err.Error()))
	}
	if c.info.Verb == "watch" {
		places := c.watches
		if c.credential.Kubelet {
			places = c.kubeletWatches
		}
		done, err := places.Take(c.user)
		if err != nil {
			return err
		}
		defer done()
		c.r = c.r.WithContext(r.pass.Lasts)
	}
	return r.answer()
}

func (r *read) answer() error {
	// A refusal is not worth a view.
	if render.Wants(r.r) == render.Nothing && r.Uplink.Online() && !r.Views.Holds(r.scope) {
		return r.forward(nil)
	}
	answer, err := r.ask()
	if protocol.Unsupported.Is(err) {
		return r.forward(r.unsupported())
	}
	if errors.Is(err, source.ErrNotShown) {
		return r.forbidden(err.Error())
	}
	if err != nil {
		return err
	}
	defer answer.Close()
	if answer.Response != nil {
		r.relay(answer.Response)
		return nil
	}
	format, err := render.Negotiate(r.r, r.info.Verb, r.scope.GVR(), answer.Resource)
	if err != nil {
		// The apiserver words some of these in terms of its own insides.
		return r.forward(err)
	}
	switch r.info.Verb {
	case "get":
		return r.get(answer, format)
	case "list":
		return r.list(answer, format)
	}
	return r.watch(answer, format)
}

func (r *read) ask() (*source.Answer, error) {
	asked := &source.Read{
		Scope: r.scope, Caller: r.user, Only: r.pass.Only, Request: r.request(), Version: r.version, Latest: r.options.ResourceVersion == "",
		Initial: r.options.SendInitialEvents != nil && *r.options.SendInitialEvents, Bookmarks: r.options.AllowWatchBookmarks,
	}
	switch render.Wants(r.r) {
	case render.TableRows:
		asked.Form = source.Table
	case render.MetadataOnly:
		asked.Form = source.Metadata
	case render.WholeObjects, render.Nothing:
	}
	if r.credential.Kubelet && r.info.Resource == "pods" && (r.info.Verb == "list" || asked.Initial) {
		r.Kubelet.Pods.KubeletListed()
	}
	from := r.overlaid(asked)
	if from == nil && overlay.OwnVersion(r.version) {
		return nil, snapshot.ErrExpired
	}
	if from == nil {
		from = r.Source
	}
	switch r.info.Verb {
	case "get":
		return from.Get(r.ctx(), asked)
	case "watch":
		return from.Watch(r.ctx(), asked)
	}
	if err := r.paging(asked); err != nil {
		return nil, err
	}
	return from.List(r.ctx(), asked)
}

// overlaid returns nil for a read that is answered as the apiserver would.
func (r *read) overlaid(asked *source.Read) source.Source {
	if r.Kubelet == nil || asked.Form != source.WholeObjects {
		return nil
	}
	role := overlay.RoleOf(r.user, r.r.UserAgent())
	if r.credential.Kubelet {
		role = overlay.Kubelet
	}
	return r.Kubelet.Overlays.For(role, r.scope)
}

// authorizedAsScope is false where a name or a namespace counts otherwise, as under the old /watch/ paths.
func (r *read) authorizedAsScope() bool {
	return r.info.Verb == "get" || r.info.Name == r.scope.Exact(selector.NameField) && r.info.Namespace == r.scope.Scope().Namespace
}

// unsupported is the offline answer to what the node cannot make a view of.
func (r *read) unsupported() error {
	// A field that the node does not know may be one that the cluster does.
	if (r.info.Verb == "get" || r.scope.Scope().Fields == "") && r.Views.Holds(r.scope) {
		return noSuchResource()
	}
	return nil
}

// authorize returns a pass or a Status. held says that the node has what is asked for.
func (c *call) authorize(verb string, scope *selector.Selector, held bool) (*gate.Pass, error) {
	pass, err := c.Gate.Admit(c.ctx(), c.credential, verb, scope)
	denied, ok := errors.AsType[*gate.Denied](err)
	if !ok {
		if err == nil {
			c.user = pass.User
		}
		return pass, err
	}
	c.user = denied.User
	if scope != nil {
		// A stranger must not learn which names the node holds.
		held = denied.User == "" && c.Views.HoldsAnyOf(scope.GVR()) || c.Views.Holds(scope)
	}
	switch {
	case denied.Unverified != nil && !held:
		return nil, denied.Unverified
	case denied.Unverified != nil && denied.User == "":
		return nil, apierrors.NewUnauthorized("Unauthorized: metarelay does not know this token and cannot ask: " + denied.Unverified.Error())
	case denied.User == "":
		return nil, apierrors.NewUnauthorized("Unauthorized")
	case denied.Unverified != nil:
		return nil, c.forbidden("metarelay does not know of such a right and cannot ask: " + denied.Unverified.Error())
	}
	return nil, c.forbidden(denied.Reason)
}

// forbidden is worded as the apiserver words it.
func (c *call) forbidden(reason string) error {
	where := "at the cluster scope"
	if c.info.Namespace != "" {
		where = fmt.Sprintf("in the namespace %q", c.info.Namespace)
	}
	message := fmt.Sprintf("User %q cannot %s resource %q in API group %q %s", c.user, c.info.Verb, c.info.Resource, c.info.APIGroup, where)
	if reason != "" {
		message += ": " + reason
	}
	return apierrors.NewForbidden(c.groupResource(), c.info.Name, errors.New(message))
}

func (c *call) groupResource() schema.GroupResource {
	return schema.GroupResource{Group: c.info.APIGroup, Resource: c.info.Resource}
}

// describe counts an answer of the node's, and gives it the apiserver's warnings and that of its age.
func (r *read) describe(answer *source.Answer) {
	from := "node"
	if answer.Confirmed {
		from = "apiserver"
	}
	r.answers.WithLabelValues(from).Inc()
	if answer.Age.Stale {
		r.warnStale(answer.Age.CurrentAt)
	}
	for _, warning := range answer.Resource.Warnings {
		r.w.Header().Add("Warning", warning)
	}
}

func (r *read) get(answer *source.Answer, format *render.Format) error {
	for item, err := range answer.Objects.All {
		if err != nil {
			return r.forward(apierrors.NewInternalError(err))
		}
		return r.stream(answer, format, func(out render.Out) error { return format.WriteObject(out, item) })
	}
	r.describe(answer)
	return apierrors.NewNotFound(r.groupResource(), r.info.Name)
}

// stream answers with what write renders. If that fails before the client has had anything, the apiserver is asked.
func (r *read) stream(answer *source.Answer, format *render.Format, write func(render.Out) error) error {
	if answer.Objects.Bytes > smallAnswer && !r.credential.Kubelet {
		ctx, cancel := context.WithTimeout(r.ctx(), turnWait)
		defer cancel()
		release, err := r.answering.Take(ctx, r.user)
		if err != nil {
			return protocol.TooMany.Because("too many large answers are waiting for their clients to read them")
		}
		defer release()
	}
	var to io.Writer
	end := func() {}
	defer func() { end() }()
	out := &body{ctx: r.ctx(), budget: r.Memory, begin: func(last bool, size int) (io.Writer, error) {
		if to == nil {
			if !last {
				size = max(int(answer.Objects.Bytes), size)
			}
			r.describe(answer)
			to, end = r.beginAnswer(http.StatusOK, format.ContentType(), size, last)
		}
		return to, nil
	}}
	defer out.discard()
	err := write(out)
	if err == nil {
		err = out.flush(true)
	}
	switch {
	case err != nil && out.sent:
		abort()
	case errors.Is(err, store.ErrGone):
		return r.forward(store.ErrLost)
	case err != nil:
		return r.forward(apierrors.NewInternalError(err))
	}
	return nil
}
