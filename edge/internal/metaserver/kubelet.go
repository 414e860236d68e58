package metaserver

import (
	"errors"
	"fmt"
	"net/http"

	authenticationv1 "k8s.io/api/authentication/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/metarelay/metarelay/edge/internal/eventqueue"
	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/edge/internal/overlay"
	"github.com/metarelay/metarelay/edge/internal/pods"
	"github.com/metarelay/metarelay/edge/internal/podtoken"
	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/source"
)

// Kubelet is the parts that the server needs only with a kubelet behind it.
type Kubelet struct {
	Overlays *overlay.Overlays
	Pods     *pods.Table
	Tokens   *podtoken.Tokens
	Events   *eventqueue.Queue
	Client   *nodeclient.Client
	// Issued hears of each token that the apiserver gives the kubelet. It must not block.
	Issued func(token string)
	// Lacking says what the node has yet to fetch for an offline reboot.
	Lacking func() error
}

// prepared answers nodeca.PreparedPath.
func (c *call) prepared() error {
	if err := c.Kubelet.Lacking(); err != nil {
		return apierrors.NewServiceUnavailable(err.Error())
	}
	c.health()
	return nil
}

// readsKubeletLease is a read that no view is made for. Each renewal would come back over the link and be committed, and offline it is of no use.
func (c *call) readsKubeletLease() bool {
	return c.credential.Kubelet && c.info.APIGroup == coordinationv1.GroupName && c.info.Resource == "leases"
}

// kubeletWrite returns the handler of a write that the node takes part in, or nil for one that is only forwarded.
func (c *call) kubeletWrite() func(body []byte) error {
	if !c.credential.Kubelet || c.info.APIGroup != "" || c.info.Namespace == "" || c.r.URL.Query().Has("dryRun") {
		return nil
	}
	patches := c.info.Verb == "patch" && c.r.Header.Get("Content-Type") == string(types.StrategicMergePatchType)
	switch resource, creates := c.info.Resource+"/"+c.info.Subresource, c.info.Verb == "create"; {
	case patches && resource == "pods/status":
		return c.patchStatus
	case creates && resource == "serviceaccounts/token":
		return c.createToken
	case creates && resource == "events/":
		return c.createEvent
	case patches && resource == "events/":
		return c.repeatEvent
	}
	return nil
}

// decodeInto reads JSON or protobuf. Its error has no part of the body.
func decodeInto(body []byte, into runtime.Object) error {
	if decoded, _, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, into); err != nil || decoded != into {
		return fmt.Errorf("the body is no %T", into)
	}
	return nil
}

// patchStatus answers as the apiserver does, or with 503. The kubelet then sends what is true by then.
func (c *call) patchStatus(patch []byte) error {
	settle, premature := c.Kubelet.Pods.Report(c.ctx(), c.Kubelet.Client, c.info.Namespace, c.info.Name, patch)
	taken := false
	defer func() { settle(taken) }()
	if premature {
		return apierrors.NewServiceUnavailable("metarelay holds this status back: the pod was ready, and a kubelet that has just started has yet to probe it")
	}
	return c.forwardWith(func(response *source.Response) {
		taken = response.Status == http.StatusOK
		c.relay(response)
	}, nil)
}

func (c *call) createToken(body []byte) error {
	request := &authenticationv1.TokenRequest{}
	if decodeInto(body, request) != nil {
		return c.forward(nil)
	}
	learn := func(response *source.Response, body []byte) {
		if answer := (&authenticationv1.TokenRequest{}); response.Status == http.StatusCreated && decodeInto(body, answer) == nil {
			c.Kubelet.Tokens.Learn(request, answer.Status.Token)
			c.Kubelet.Issued(answer.Status.Token)
		}
	}
	return c.forwardOrAnswer(learn, func(outage error) error {
		answer, err := c.Kubelet.Tokens.Answer(c.info.Namespace, c.info.Name, request)
		if err != nil {
			return fmt.Errorf("%w, and %w", outage, err)
		}
		text, err := json.Marshal(answer)
		if err != nil {
			return err
		}
		return c.answerAlone(http.StatusCreated, text)
	})
}

func (c *call) createEvent(body []byte) error {
	event := &corev1.Event{}
	if decodeInto(body, event) != nil {
		return c.forward(nil)
	}
	return c.forwardOrQueue(http.StatusCreated, func() ([]byte, error) { return c.Kubelet.Events.Add(c.info.Namespace, event) })
}

func (c *call) repeatEvent(patch []byte) error {
	return c.forwardOrQueue(http.StatusOK, func() ([]byte, error) { return c.Kubelet.Events.Repeat(c.info.Namespace, c.info.Name, patch) })
}

// forwardOrQueue also queues an Event whose outcome is unknown, as its delivery can be repeated.
func (c *call) forwardOrQueue(code int, queue func() ([]byte, error)) error {
	failure := c.Gate.Outage()
	if failure == nil {
		failure = c.forwardWhole(c.ctx(), func(*source.Response, []byte) {})
	}
	if failure == nil || statusOf(failure).Code != http.StatusServiceUnavailable {
		return failure
	}
	queued, err := queue()
	if errors.Is(err, eventqueue.ErrUnknown) {
		// On this answer the kubelet sends the whole Event, with its new count.
		return apierrors.NewNotFound(c.groupResource(), c.info.Name)
	}
	if err != nil {
		return fmt.Errorf("%w, and %w", failure, err)
	}
	return c.answerAlone(code, queued)
}

// answerAlone answers a write in the apiserver's place.
func (c *call) answerAlone(code int, object []byte) error {
	format := render.Plain(c.r, "")
	body, err := format.Document(object)
	if err != nil {
		return err
	}
	c.answers.WithLabelValues("node").Inc()
	c.respond(code, format.ContentType(), body)
	return nil
}
