package metaserver

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/edge/internal/gate"
	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/view"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// futureWait is how long the apiserver waits for a version that it has not reached.
	futureWait = 3 * time.Second
	// tableWait is how long the apiserver gets to begin a table before the node renders it.
	tableWait = 3 * time.Second
)

// read is a get, list or watch that has its view.
type read struct {
	*call
	scope   *selector.Selector
	options internalversion.ListOptions
	// version is the request's resourceVersion, and 0 for none.
	version uint64
	pass    *gate.Pass
	reader  *view.Reader
	format  *render.Format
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
	if c.info.Verb == "watch" {
		done, err := c.watches.Take(c.user)
		if err != nil {
			return err
		}
		defer done()
		c.r = c.r.WithContext(r.pass.Lasts)
	}
	if err := r.open(); protocol.Unsupported.Is(err) {
		return c.forward(r.unsupported())
	} else if err != nil {
		return err
	}
	defer r.reader.Close()
	if r.format, err = render.Negotiate(c.r, c.info.Verb, r.scope.GVR(), r.reader.Resource); err != nil {
		// The apiserver words some of these in terms of its own insides.
		return c.forward(err)
	}
	switch c.info.Verb {
	case "get":
		return r.get()
	case "list":
		return r.list()
	}
	return r.watch()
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

func (r *read) open() (err error) {
	ctx, cancel := context.WithTimeoutCause(r.ctx(), requestTimeout, errors.New("the data is still on its way to the node"))
	defer cancel()
	q := view.Query{Scope: r.scope, Caller: r.user, From: r.pastVersion()}
	if r.info.Verb == "get" {
		r.reader, err = r.Views.OpenName(ctx, q)
	} else {
		r.reader, err = r.Views.Open(ctx, q)
	}
	switch {
	case err != nil:
		return err
	case r.reader.Resource.Namespaced && r.info.Verb == "get" && r.scope.Scope().Namespace == "":
		r.reader.Close()
		return protocol.Unsupported.Because("a get of this resource needs a namespace")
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

// remote says whether the apiserver has answered a read that the node could only approximate.
func (r *read) remote() bool {
	switch {
	case !r.Uplink.Online() || r.pass.Only != nil:
		return false
	case r.ConsistentReads && r.options.ResourceVersion == "" && r.options.Continue == "":
		return r.preferRemote(requestTimeout)
	}
	return r.format.IsTable() && r.preferRemote(tableWait)
}

// reach makes sure that the view is not older than the request's version. If it
// is, the request is answered otherwise, and reach says so.
func (r *read) reach() (answered bool, err error) {
	if r.version == 0 {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(r.ctx(), futureWait)
	defer cancel()
	if r.reader.Reach(ctx, r.version) {
		return false, nil
	}
	tooLarge := apierrors.NewTimeoutError(fmt.Sprintf("Too large resource version: %d, current: %d", r.version, r.reader.Version()), 1)
	tooLarge.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: metav1.CauseTypeResourceVersionTooLarge, Message: "Too large resource version"}}
	return true, r.forward(tooLarge)
}

func (r *read) begin() {
	r.answers.WithLabelValues("node").Inc()
	if currentAt, stale := r.reader.Stale(); stale {
		r.warnStale(currentAt)
	}
}

func (r *read) get() error {
	if r.remote() {
		return nil
	}
	if answered, err := r.reach(); answered {
		return err
	}
	found := r.reader.State().From("")
	if r.pass.Only != nil && (len(found) == 0 || !slices.ContainsFunc(r.pass.Only, func(s *selector.Selector) bool {
		matcher, err := s.Bind(r.reader.Resource)
		return err == nil && found[0].In(matcher)
	})) {
		return r.forbidden("metarelay does not know of such a right and cannot ask")
	}
	r.begin()
	if len(found) == 0 {
		return apierrors.NewNotFound(r.groupResource(), r.info.Name)
	}
	body, err := r.format.Object(found[0])
	if err != nil {
		return r.forward(apierrors.NewInternalError(err))
	}
	r.respond(http.StatusOK, r.format.ContentType(), body)
	return nil
}
