package e2e

import (
	"bufio"
	"bytes"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/fakekubelet"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/site"
)

// unique is what differs between two objects that were made alike.
var unique = regexp.MustCompile(`"(uid|resourceVersion|creationTimestamp|deletionTimestamp|time|lastTransitionTime|token|expirationTimestamp)":"[^"]*"`)

func TestWritesConformAndAreReadBack(t *testing.T) {
	s, _, edge := newRelay(t)
	twinSite := site.New(t, sharedPlane, binaries)
	var encoded bytes.Buffer
	s.Must(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme).Encode(&corev1.ConfigMap{
		TypeMeta: metav1.TypeMeta{Kind: "ConfigMap", APIVersion: "v1"}, ObjectMeta: metav1.ObjectMeta{Name: "binary"},
	}, &encoded))
	const (
		maps, pods, deployments = "/api/v1/namespaces/NS/configmaps", "/api/v1/namespaces/NS/pods", "/apis/apps/v1/namespaces/NS/deployments"
		spec                    = `"spec":{"containers":[{"name":"c","image":"i"}]}`
	)
	writes := []struct{ method, uri, contentType, body string }{
		{"POST", maps, "", `{"metadata":{"name":"a","labels":{"in":"yes"}}}`},
		{"POST", maps, "", `{"metadata":{"name":"a"}}`},
		{"POST", maps, "", `{"metadata":{"name":"Not Valid"}}`},
		{"POST", maps, "", `{"metadata":`},
		{"POST", maps, "", `{"metadata":{"name":"warned"},"unknown":1}`},
		{"POST", maps + "?fieldValidation=Strict", "", `{"metadata":{"name":"strict"},"unknown":1}`},
		{"POST", maps + "?dryRun=All", "", `{"metadata":{"name":"dry"}}`},
		{"POST", maps, asYAML, "metadata:\n  name: yaml\n  finalizers: [example.com/hold]\n"},
		{"POST", maps, asProtobuf, encoded.String()},
		{"POST", maps, "text/plain", "x"},
		{"POST", maps, "", `{"data":{"x":"` + strings.Repeat("x", 3<<20) + `"}}`},
		{"PUT", maps + "/a", "", `{"metadata":{"name":"a","labels":{"in":"yes"}},"data":{"k":"v"}}`},
		{"PUT", maps + "/a", "", `{"metadata":{"name":"a","resourceVersion":"1"}}`},
		{"PUT", maps + "/absent", "", `{"metadata":{"name":"absent"}}`},
		{"PATCH", maps + "/a", "", `{"data":{"merge":"1"}}`},
		{"PATCH", maps + "/a", "", `{"data":{"merge":"1"}}`},
		{"PATCH", maps + "/a", "application/json-patch+json", `[{"op":"remove","path":"/data/k"}]`},
		{"PATCH", maps + "/a", "application/strategic-merge-patch+json", `{"metadata":{"labels":{"in":null}}}`},
		{"PATCH", maps + "/applied?fieldManager=one", "application/apply-patch+yaml", `{"apiVersion":"v1","kind":"ConfigMap","data":{"k":"1"}}`},
		{"PATCH", maps + "/applied?fieldManager=two", "application/apply-patch+yaml", `{"apiVersion":"v1","kind":"ConfigMap","data":{"k":"2"}}`},
		{"PATCH", maps + "/applied?fieldManager=two&force=true", "application/apply-patch+yaml", `{"apiVersion":"v1","kind":"ConfigMap","data":{"k":"2"}}`},
		{"DELETE", maps + "/a?dryRun=All", "", ""},
		{"DELETE", maps + "/a", "", `{"preconditions":{"resourceVersion":"1"},"dryRun":["All"],"propagationPolicy":"Sideways"}`},
		{"DELETE", maps + "/a", "", ""},
		{"DELETE", maps + "/a", "", ""},
		{"DELETE", maps + "/yaml", "", ""},
		{"PATCH", maps + "/yaml", "", `{"metadata":{"finalizers":null}}`},
		{"DELETE", maps, "", ""},
		{"POST", pods, "", `{"metadata":{"name":"p"},` + spec + `}`},
		{"PATCH", pods + "/p/status", "", `{"status":{"message":"hello"}}`},
		{"POST", pods + "/p/binding", "", `{"metadata":{"name":"p"},"target":{"name":"n1"}}`},
		{"POST", pods + "/p/eviction", "", `{"apiVersion":"policy/v1","kind":"Eviction","metadata":{"name":"p"},"deleteOptions":{"gracePeriodSeconds":0}}`},
		{"POST", deployments, "", `{"metadata":{"name":"d"},"spec":{"selector":{"matchLabels":{"a":"b"}},"template":{"metadata":{"labels":{"a":"b"}},` + spec + `}}}`},
		{"PATCH", deployments + "/d/scale", "", `{"spec":{"replicas":3}}`},
		{"POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", "", `{}`},
		{"POST", "/api/v1/nothings", "", `{}`},
		{"OPTIONS", maps, "", ""},
	}
	views := []string{maps + "?labelSelector=in", maps + "/a", maps, pods, deployments}
	for _, w := range writes {
		do := func(c api.Client, namespace string) api.Answer {
			if w.contentType != "" {
				c = c.With("Content-Type", w.contentType)
			}
			answer := c.Do(t.Context(), w.method, strings.Replace(w.uri, "NS", namespace, 1), w.body)
			answer.Body = unique.ReplaceAll(bytes.ReplaceAll(answer.Body, []byte(namespace), []byte("NS")), []byte(`"$1":""`))
			return answer
		}
		got, want := do(edge.API, s.Namespace), do(s.Cluster, twinSite.Namespace)
		if err := difference(got, want); err != nil || !slices.Equal(got.Header["Warning"], want.Header["Warning"]) {
			t.Errorf("%s %s %.80q: warnings %q and %q: %v", w.method, w.uri, w.body, got.Header["Warning"], want.Header["Warning"], err)
		}
		for _, uri := range views {
			uri = strings.Replace(uri, "NS", s.Namespace, 1)
			if err := difference(edge.API.Get(t.Context(), uri), s.Cluster.Get(t.Context(), uri)); err != nil {
				t.Errorf("after %s %s, %s is stale: %v", w.method, w.uri, uri, err)
			}
		}
	}
}

func TestThousandWritesAreReadBackOverASlowLink(t *testing.T) {
	s, _, edge := newRelay(t)
	maps := s.Path("configmaps")
	s.Get(edge.API, maps+"?labelSelector=in")
	edge.Link.Set(faultlink.Conditions{Delay: 100 * time.Millisecond})
	const writers, rounds = 20, 50
	var all errgroup.Group
	for writer := range writers {
		all.Go(func() error {
			name, client := fmt.Sprint("w", writer), edge.API
			if writer%2 == 0 { // the cloud must find the version in either encoding
				client = client.With("Accept", asProtobuf)
			}
			for round := range rounds {
				w := []struct {
					method, uri, body string
					exists, selected  bool
				}{
					{"POST", maps, `{"metadata":{"name":"` + name + `","labels":{"in":"yes"}},"data":{"round":"%d"}}`, true, true},
					{"PATCH", maps + "/" + name, `{"data":{"round":"%d"}}`, true, true},
					{"PATCH", maps + "/" + name, `{"metadata":{"labels":null},"data":{"round":"%d"}}`, true, false},
					{"PATCH", maps + "/" + name, `{"metadata":{"labels":{"in":"yes"}},"data":{"round":"%d"}}`, true, true},
					{"DELETE", maps + "/" + name, `{"gracePeriodSeconds":%d}`, false, false},
				}[round%5]
				if err := client.Do(t.Context(), w.method, w.uri, fmt.Sprintf(w.body, round)).Err(); err != nil {
					return err
				}
				listed := edge.API.Get(t.Context(), maps+"?labelSelector=in").Get(`items.#(metadata.name=="` + name + `").data.round`)
				got := edge.API.Get(t.Context(), maps+"/"+name)
				if listed.Exists() != w.selected || w.selected && listed.Int() != int64(round) ||
					w.exists && got.Get("data.round").Str != fmt.Sprint(round) || !w.exists && got.Code != http.StatusNotFound {
					return fmt.Errorf("round %d of %s: the list has %q, and the get %s", round, name, listed.Raw, got)
				}
			}
			return nil
		})
	}
	s.Must(all.Wait())
}

func TestWriteIsReadBackFromADormantViewAfterACrashOffline(t *testing.T) {
	s, _, edge := newRelay(t, "--view-idle-time=10ms")
	s.ConfigMap("old")
	s.Get(edge.API, s.Path("configmaps"))
	s.AwaitMetric(edge.Admin, 1, "metarelay_edge_views", "dormant")
	s.Do(edge.API, http.MethodDelete, s.Path("configmaps/old"), "")
	s.AwaitMetric(edge.Admin, 1, "metarelay_edge_views", "dormant")
	s.Do(edge.API, http.MethodPost, s.Path("configmaps"), `{"metadata":{"name":"new"}}`)
	edge.Link.Cut()
	s.Crash(edge.Process)
	s.ExpectNames(edge.API, s.Path("configmaps"), "new")
}

func TestWritesAreNeverQueuedOrRepeated(t *testing.T) {
	s, _, edge := newRelay(t)
	maps, body := s.Path("configmaps"), `{"metadata":{"generateName":"once-"}}`
	edge.Link.Set(faultlink.Conditions{Stalled: true})
	answered := make(chan api.Answer)
	go func() { answered <- edge.API.Do(t.Context(), http.MethodPost, maps, body) }()
	s.Until("the write to be made", func() bool { return site.Names(s.Get(s.Cluster, maps)) != "" })
	s.Cut(edge)
	s.ExpectStatus(<-answered, http.StatusServiceUnavailable, "the outcome of this request is unknown")
	refused := edge.API.Do(t.Context(), http.MethodPost, maps, body)
	if s.ExpectStatus(refused, http.StatusServiceUnavailable, "did not send this request"); refused.Header.Get("Retry-After") != "" {
		t.Error("Retry-After would make clients sit out ten tries")
	}
	s.Mend(edge)
	s.Do(edge.API, http.MethodPost, maps, `{"metadata":{"name":"after"}}`)
	if names := site.Names(s.Get(s.Cluster, maps)); len(strings.Fields(names)) != 2 {
		t.Errorf("the cluster has %q", names)
	}
}

func TestConsistentReadsAskTheApiserverWhileConnected(t *testing.T) {
	s, _, edge := newRelay(t, "--consistent-reads")
	for i := range 20 {
		want := s.ConfigMap(fmt.Sprint("c", i)).Version()
		if got := s.Get(edge.API, s.Path("configmaps")).Version(); got < want {
			t.Fatalf("the list is at %d, after a write at %d", got, want)
		}
	}
	s.AwaitSame(edge.API, s.Path("configmaps?resourceVersion=0"))
	s.AwaitMetric(edge.Admin, 20, "metarelay_edge_answers_total", "apiserver")
	s.Cut(edge)
	s.AwaitSame(edge.API, s.Path("configmaps"))
}

func TestLogsStream(t *testing.T) {
	s, _, edge := newRelay(t)
	// The test stands in for the kubelet, and writes each line only when the last has been read.
	lines := make(chan string)
	fakekubelet.Start(s, edge.Name, "p", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for line := "first"; ; {
			fmt.Fprintln(w, line)
			_ = http.NewResponseController(w).Flush()
			select {
			case line = <-lines:
			case <-r.Context().Done():
				return
			}
		}
	}))

	k := newKubectl(s, "edge", edge.API)
	follow := k.command("logs", "-f", "p")
	output, err := follow.StdoutPipe()
	s.Must(err)
	s.Must(follow.Start())
	defer func() { _, _ = follow.Process.Kill(), follow.Wait() }()
	reader := bufio.NewReader(output)
	for _, want := range []string{"first", "second", "third"} {
		if want != "first" {
			lines <- want
		}
		if got, err := reader.ReadString('\n'); got != want+"\n" {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
	}
}
