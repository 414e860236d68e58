package eventqueue

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
)

// The pause between two Events leaves a slow link to the node's catching up.
const pause, retryAfter = 50 * time.Millisecond, 5 * time.Second

// API is the apiserver, as the kubelet.
type API interface {
	Do(ctx context.Context, method, uri, contentType string, body []byte) ([]byte, error)
}

// Run delivers the Events, the oldest first, until ctx ends. reach waits until the apiserver is within reach.
func (q *Queue) Run(ctx context.Context, api API, reach func(context.Context) error) error {
	for ctx.Err() == nil {
		wait := pause
		if q.deliverNext(ctx, api, reach) != nil {
			wait = retryAfter
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
	return nil
}

func (q *Queue) deliverNext(ctx context.Context, api API, reach func(context.Context) error) error {
	if err := reach(ctx); err != nil {
		return err
	}
	key, e, err := q.next(ctx)
	if err != nil {
		return err
	}
	err = deliver(ctx, api, key, e.Event)
	if err != nil && !final(err) {
		return err
	}
	if err != nil {
		klog.V(1).InfoS("The apiserver has refused a queued Event", "event", key, "cause", err.Error())
		q.dropped.Inc()
	}
	q.done(key, e)
	return nil
}

// final says that asking again will not help, as when the Event's namespace has gone.
func final(err error) bool {
	refusal, refused := errors.AsType[*apierrors.StatusError](err)
	if !refused {
		return false
	}
	code := refusal.Status().Code
	return code < http.StatusInternalServerError && code != http.StatusUnauthorized && code != http.StatusTooManyRequests
}

// deliver may be repeated. An Event that the cluster has from before the outage gets the later count.
func deliver(ctx context.Context, api API, key string, event []byte) error {
	namespace, name, _ := strings.Cut(key, "/")
	collection := "/api/v1/namespaces/" + url.PathEscape(namespace) + "/events"
	_, err := api.Do(ctx, http.MethodPost, collection, runtime.ContentTypeJSON, event)
	if !apierrors.IsAlreadyExists(err) {
		return err
	}
	uri := collection + "/" + url.PathEscape(name)
	// A kubelet may not get an Event, but a patch that changes nothing returns it.
	present, err := api.Do(ctx, http.MethodPatch, uri, string(types.MergePatchType), []byte("{}"))
	if err != nil || gjson.GetBytes(present, "count").Int() >= gjson.GetBytes(event, "count").Int() {
		return err
	}
	_, err = api.Do(ctx, http.MethodPatch, uri, string(types.MergePatchType), []byte(gjson.GetBytes(event, "{count,lastTimestamp,message}").Raw))
	return err
}
