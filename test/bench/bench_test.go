// Package bench measures the real programs beside the baseline: the same clients
// talking straight to a real kube-apiserver. docs/performance.md has the method.
package bench

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"regexp"
	"sync/atomic"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

var (
	only      = flag.String("only", "", "run only the parts whose name matches")
	idleTime  = flag.Duration("idle", 10*time.Minute+10*time.Second, "least time for which the idle node is measured")
	chartFile = flag.String("chart", "", "file to draw the chart into")
)

const protobuf = api.AsProtobuf

type bench struct {
	*site.Site
	began  time.Time
	random *rand.Rand
	rows   []row
	cloud  *relay.Cloud
	// token is a service account's, which may read everything.
	token string
	pods  int
}

func BenchmarkRelay(tb *testing.B) {
	binaries, err := relay.Build(tb.Context(), tb.TempDir())
	if err != nil {
		tb.Fatal(err)
	}
	b := &bench{began: time.Now(), random: rand.New(rand.NewPCG(1, 1))}
	b.say("Starting the control plane")
	b.Site = site.New(tb, nil, binaries)
	account := b.Account("agent")
	b.token, b.cloud = account.Token, b.Cloud()
	b.Allow(account.User, true, site.Rule("*", "*", "get,list,watch"))
	finishIdle := b.idle()
	for _, part := range []struct {
		name string
		run  func()
	}{
		{"updates", b.updates}, {"disk", b.diskWrites}, {"latency", b.latency}, {"pods", b.podList}, {"rejoin", b.rejoin}, {"names", b.reconnect}, {"outage", b.outage},
		{"burst", b.burst}, {"watchers", b.manyWatchers}, {"listeners", b.listeners}, {"fanout", b.fanOut}, {"tenfold", b.tenfold},
		{"large", b.large}, {"secrets", b.secrets}, {"idle", finishIdle}, {"kubelets", b.kubelets},
	} {
		if regexp.MustCompile(*only).MatchString(part.name) {
			b.say("Measuring: " + part.name)
			part.run()
		}
	}
	fmt.Print("\n", table(b.rows), "\n")
	if *chartFile != "" {
		b.Must(os.WriteFile(*chartFile, []byte(chart(b.rows)), 0o600))
	}
}

// apart returns a bench with a cluster of its own, which the caller must stop.
func (b *bench) apart() *bench {
	return &bench{Site: site.New(b.T, nil, b.Binaries), began: b.began, random: b.random}
}

// edge starts a node whose caller is the service account.
func (b *bench) edge(name string) *relay.Edge {
	edge := b.Edge(b.cloud, name)
	edge.API = edge.API.As(b.token)
	b.Get(edge.API, "/apis")
	return edge
}

// direct is the baseline's client, behind a proxy that counts as a node's does.
func (b *bench) direct() (api.Client, *faultlink.Link) {
	apiserver, link := b.ClusterBehindLink()
	return apiserver.As(b.token), link
}

// counter counts the lines of a watch without decoding them, so that the client costs both sides the same little.
type counter struct {
	server  string
	lines   atomic.Int64
	arrived chan time.Time
	stop    context.CancelFunc
}

func (b *bench) count(c api.Client, uri string) *counter {
	ctx, stop := context.WithCancel(b.T.Context())
	from := b.Get(b.Cluster, api.Query(uri, "limit=1")).Version()
	if c.URL != b.Cluster.URL {
		// Only a whole list makes a node hold a large collection. Otherwise it would forward the watch.
		from = b.Get(c.With("Accept", "application/json"), uri).Version()
	}
	open := func() (*http.Response, error) {
		return c.Open(ctx, http.MethodGet, api.Query(uri, "watch=true&resourceVersion=%d", from), "")
	}
	response, err := open() //nolint:bodyclose // read closes it
	b.Must(err)
	w := &counter{server: c.URL, arrived: make(chan time.Time, 1), stop: stop}
	go func() {
		// The apiserver ends a watch that falls behind. Like any client, this one then goes on from its last event.
		for err == nil {
			last := w.read(response)
			if ctx.Err() != nil || last.Version == 0 {
				return
			}
			from = last.Version
			response, err = open() //nolint:bodyclose // read closes it
			if err == nil {
				b.say("A watch of " + c.URL + " ended, and was resumed")
			}
		}
	}()
	return w
}

// read counts the events of a watch until it ends, and returns the last.
func (w *counter) read(watch *http.Response) api.Event {
	defer watch.Body.Close()
	var last []byte
	lines := bufio.NewScanner(watch.Body)
	for lines.Buffer(nil, 1<<20); lines.Scan(); {
		last = append(last[:0], lines.Bytes()...)
		w.lines.Add(1)
		select {
		case w.arrived <- time.Now():
		default:
		}
	}
	return api.ParseEvent(last)
}

func (b *bench) awaitLines(want int, watchers ...*counter) {
	for _, w := range watchers {
		for deadline := time.Now().Add(5 * time.Minute); w.lines.Load() < int64(want); time.Sleep(time.Millisecond) {
			if time.Now().After(deadline) {
				b.T.Fatalf("a watcher of %s has %d events of %d", w.server, w.lines.Load(), want)
			}
		}
	}
}

func stopAll(watchers []*counter) {
	for _, w := range watchers {
		w.stop()
	}
}

// fetch reads an answer and drops it, and returns its size.
func (b *bench) fetch(c api.Client, uri string) int64 {
	response, err := c.Open(b.T.Context(), http.MethodGet, uri, "")
	b.Must(err)
	defer response.Body.Close()
	size, err := io.Copy(io.Discard, response.Body)
	b.Must(err)
	b.Must(site.Expect(response.StatusCode == http.StatusOK, "%s gave %d", uri, response.StatusCode))
	return size
}

// sync makes a node hold a collection. The answer begins when it does, and is not read.
func (b *bench) sync(edge *relay.Edge, uri string) {
	response, err := edge.API.Open(b.T.Context(), http.MethodGet, uri, "")
	b.Must(err)
	b.Must(response.Body.Close())
	b.Must(site.Expect(response.StatusCode == http.StatusOK, "%s gave %d", uri, response.StatusCode))
}

// expectNothingForwarded makes sure that a node was measured, and not the apiserver behind it.
func (b *bench) expectNothingForwarded(edge *relay.Edge) {
	forwarded := b.Forwarded(edge)
	b.Must(site.Expect(forwarded == 0, "%s has forwarded %v requests", edge.Name, forwarded))
}

// traffic is bytes on a link: all of the IP packets, and their TCP payload alone.
type traffic struct{ ip, payload float64 }

func trafficOf(link *faultlink.Link) traffic {
	return traffic{float64(link.IPBytes()), float64(link.Bytes())}
}

func (t traffic) minus(other traffic) traffic {
	return traffic{t.ip - other.ip, t.payload - other.payload}
}

func (t traffic) per(count float64) traffic { return traffic{t.ip / count, t.payload / count} }

// crossing is what crosses a link for something, the last acknowledgements included.
func crossing(link *faultlink.Link, do func()) traffic {
	before := trafficOf(link)
	do()
	time.Sleep(250 * time.Millisecond)
	return trafficOf(link).minus(before)
}

func (b *bench) ensurePods(count int) {
	b.CreateMany(b.Path("pods"), count-b.pods, func(i int) string { return workload.Pod(b.random, b.pods+i) })
	b.pods = count
}
