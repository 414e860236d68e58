package e2e

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

// informed is an unmodified informer on the test's ConfigMaps, and the requests that it has made.
type informed struct {
	cache.SharedIndexInformer
	next http.RoundTripper

	mu      sync.Mutex
	queries []string
}

func (i *informed) RoundTrip(r *http.Request) (*http.Response, error) {
	i.mu.Lock()
	i.queries = append(i.queries, r.URL.RawQuery)
	i.mu.Unlock()
	return i.next.RoundTrip(r)
}

func (i *informed) requests() []string {
	i.mu.Lock()
	defer i.mu.Unlock()
	return slices.Clone(i.queries)
}

// plainListClient is how a client tells informers not to use streaming lists.
type plainListClient struct{ kubernetes.Interface }

func (plainListClient) IsWatchListSemanticsUnSupported() bool { return true }

func startInformer(s *site.Site, c api.Client, contentType string, streaming bool) *informed {
	s.T.Helper()
	i, config := &informed{}, c.Config()
	config.ContentType, config.AcceptContentTypes = contentType, contentType
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { i.next = next; return i })
	var client kubernetes.Interface = kubernetes.NewForConfigOrDie(config)
	if !streaming {
		client = plainListClient{client}
	}
	factory := informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithNamespace(s.Namespace))
	i.SharedIndexInformer = factory.Core().V1().ConfigMaps().Informer()
	ctx, stop := context.WithCancel(s.T.Context())
	factory.Start(ctx.Done())
	s.T.Cleanup(func() { stop(); factory.Shutdown() })
	s.Until("the informer to sync", i.HasSynced)
	return i
}

func (i *informed) await(s *site.Site, want ...string) {
	s.T.Helper()
	s.Eventually("the informer's cache", func() error {
		var got []string
		for _, key := range i.GetStore().ListKeys() {
			got = append(got, strings.TrimPrefix(key, s.Namespace+"/"))
		}
		slices.Sort(got)
		return site.Expect(slices.Equal(got, want), "it has %q, not %q", got, want)
	})
}

func TestInformersSyncByStreamingAndPlainList(t *testing.T) {
	s, _, edge := newRelay(t)
	s.ConfigMap("a")
	var all []*informed
	for _, contentType := range []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf} {
		all = append(all, startInformer(s, edge.API, contentType, true), startInformer(s, edge.API, contentType, false))
	}
	s.ConfigMap("b")
	s.Delete(s.Path("configmaps/a"))
	for n, i := range all {
		i.await(s, "b")
		requests, streaming := i.requests(), n%2 == 0
		if streaming && (len(requests) != 1 || !strings.Contains(requests[0], "sendInitialEvents=true")) ||
			!streaming && (len(requests) != 2 || strings.Contains(requests[0], "watch")) {
			t.Errorf("informer %d made the requests %q", n, requests)
		}
	}
}

func TestInformersSyncOfflineAfterARestartAndThenConverge(t *testing.T) {
	s, _, edge := newRelay(t)
	s.ConfigMap("a")
	_, err := kubernetes.NewForConfigOrDie(edge.API.Config()).CoreV1().ConfigMaps(s.Namespace).List(t.Context(), metav1.ListOptions{})
	s.Must(err)
	s.Cut(edge)
	s.Crash(edge.Process)
	streaming, plain := startInformer(s, edge.API, runtime.ContentTypeProtobuf, true), startInformer(s, edge.API, runtime.ContentTypeJSON, false)
	streaming.await(s, "a")
	plain.await(s, "a")
	s.ConfigMap("b")
	s.Delete(s.Path("configmaps/a"))
	s.Mend(edge)
	streaming.await(s, "b")
	plain.await(s, "b")
	if requests := streaming.requests(); len(requests) != 1 {
		t.Errorf("the informer had to ask again: %q", requests)
	}
}
