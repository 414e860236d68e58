package bench

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/workload"
)

func (b *bench) slices() string {
	return "/apis/discovery.k8s.io/v1/namespaces/" + b.Namespace + "/endpointslices"
}

func (b *bench) updates() {
	const rounds = 100
	b.Create(b.slices(), "%s", workload.EndpointSlice(b.random, b.Namespace, "web"))
	edge := b.edge("updates")
	defer edge.Kill()
	direct, directLink := b.direct()
	size := float64(b.fetch(direct.With("Accept", protobuf), b.slices()+"/web"))
	watchers, done, patcher := []*counter{b.count(edge.API, b.slices())}, 0, b.Cluster.With("Content-Type", "application/json-patch+json")
	reference := b.count(direct.With("Accept", protobuf), b.slices())
	defer reference.stop()
	measure := func(patch func(i int) string) (relayed, baseline float64) {
		baseline = crossing(directLink, func() {
			relayed = crossing(edge.Link, func() {
				for i := range rounds {
					b.Do(patcher, http.MethodPatch, b.slices()+"/web", patch(i))
					done++
					b.awaitLines(done, watchers[0])
				}
			})
		})
		return relayed / rounds, baseline / rounds
	}
	ready := func(value bool) func(int) string {
		return func(i int) string {
			return fmt.Sprintf(`[{"op":"replace","path":"/endpoints/%d/conditions/ready","value":%v}]`, i, value)
		}
	}
	share := func(bytes float64) string { return fmt.Sprintf("%.0f B, 1/%.0f of the object", bytes, size/bytes) }
	written := edge.WrittenBytes()
	one, baseline := measure(ready(false))
	written = edge.WrittenBytes() - written
	b.report(row{"One endpoint of 100 turns unready", share(one), fmt.Sprintf("%.0f B in protobuf", baseline), "1/40, go for 1/75", size / one / 40})
	replaced, baseline := measure(func(i int) string {
		return fmt.Sprintf(`[{"op":"replace","path":"/endpoints/%d","value":%s}]`, i, workload.Endpoint(b.random, b.Namespace))
	})
	b.report(row{"One endpoint of 100 is replaced", share(replaced), fmt.Sprintf("%.0f B in protobuf", baseline), "1/40, go for 1/75", size / replaced / 40})
	for len(watchers) < 20 {
		watchers = append(watchers, b.count(edge.API, b.slices()))
	}
	twenty, baseline := measure(ready(false))
	b.report(row{"The first, with 20 local watchers", fmt.Sprintf("%.0f B", twenty), fmt.Sprintf("%.0f B, as 20 times one", 20*baseline), "as with one, within 2%", 1.02 * one / twenty})
	b.report(row{work: "Disk written for that update", relay: fmt.Sprintf("%.0f kB", written/rounds/1000), target: "report"})
}

func (b *bench) podList() {
	b.ensurePods(2000)
	pods, edge := b.Path("pods"), b.edge("pods")
	defer edge.Kill()
	time.Sleep(2 * time.Second)
	idle := edge.ResidentMiB()
	direct, directLink := b.direct()
	var size float64
	zipped := crossing(directLink, func() { b.fetch(direct.With("Accept-Encoding", "gzip").With("Accept", protobuf), pods) })
	sent := crossing(edge.Link, func() { size = float64(b.fetch(edge.API, pods)) })
	share := func(bytes float64) string { return fmt.Sprintf("%.1f kB, 1/%.0f of the JSON", bytes/1000, size/bytes) }
	b.report(row{"First sync of 2,000 pods", share(sent), fmt.Sprintf("%.1f MB of JSON; %.0f kB as gzipped protobuf", size/1e6, zipped/1000), "1/18", size / sent / 18})

	for _, format := range []string{"application/json", protobuf} {
		var local, remote []time.Duration
		for range 21 {
			local = append(local, timed(func() { b.fetch(edge.API.With("Accept", format), pods+"?resourceVersion=0") }))
			remote = append(remote, timed(func() { b.fetch(b.Cluster.As(b.token).With("Accept", format), pods+"?resourceVersion=0") }))
		}
		faster := float64(quantile(remote, 0.5)) / float64(quantile(local, 0.5))
		name := map[bool]string{true: "protobuf", false: "JSON"}[format == protobuf]
		b.report(row{"List of them in " + name, fmt.Sprintf("%s, %.1f times as fast", ms(quantile(local, 0.5)), faster), ms(quantile(remote, 0.5)), "5 times, go for 20", faster / 5})
	}
	b.expectNothingForwarded(edge)
	serving := edge.ResidentMiB()
	b.report(row{"Edge memory, idle", fmt.Sprintf("%.1f MiB", idle), "", "40 MiB", 40 / idle})
	b.report(row{"Edge memory, serving the pods in both encodings", fmt.Sprintf("%.1f MiB (peak %.1f)", serving, edge.PeakMiB()), "", "64 MiB", 64 / serving})

	w := b.count(edge.API, pods)
	b.Cut(edge)
	for i, name := range b.Get(b.Cluster, pods).Get("items.#.metadata.name").Array() {
		if i%100 == 0 {
			b.Patch(pods+"/"+name.Str, `{"metadata":{"annotations":{"example.com/request":%q}}}`, workload.Word(b.random, 36))
		}
	}
	b.Crash(b.cloud.Process)
	sent = crossing(edge.Link, func() { b.Mend(edge); b.awaitLines(20, w) })
	b.report(row{"Rejoin after a cloud restart, 1% of them changed", share(sent), fmt.Sprintf("%.0f kB to list again", zipped/1000), "1/100", size / sent / 100})

	b.Cut(edge)
	edge.Kill()
	restart := timed(func() {
		b.Start(edge.Process)
		b.fetch(edge.API, pods)
	})
	b.report(row{"Restart to first list of them, offline", ms(restart), "", "1 s", 1 / restart.Seconds()})
}

const tenResources = "configmaps secrets pods services endpoints serviceaccounts limitranges resourcequotas podtemplates persistentvolumeclaims"

// quietNode has ten views with a watcher each, in a namespace where nothing happens.
func (b *bench) quietNode(name string, cloud *relay.Cloud) *relay.Edge {
	edge := b.Edge(cloud, name)
	for resource := range strings.FieldsSeq(tenResources) {
		b.count(edge.API.As(b.token), "/api/v1/namespaces/kube-public/"+resource)
	}
	return edge
}

func (b *bench) rejoin() {
	edge := b.quietNode("rejoin", b.cloud)
	defer edge.Kill()
	identity, err := tls.LoadX509KeyPair(filepath.Join(edge.DataDir, "node.crt"), filepath.Join(edge.DataDir, "node.key"))
	b.Must(err)
	identity.Certificate = identity.Certificate[:1]
	handshake := crossing(edge.Link, func() {
		conn, err := (&tls.Dialer{Config: &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{identity}}}).DialContext(b.T.Context(), "tcp", edge.Link.Address)
		b.Must(err)
		b.Must(conn.Close())
	})
	b.Cut(edge)
	b.Crash(b.cloud.Process)
	perView := (crossing(edge.Link, func() {
		b.Mend(edge)
		b.AwaitMetric(edge.Admin, 10, "metarelay_edge_views", "live")
	}) - handshake) / 10
	b.report(row{"Rejoin with nothing changed, ten views", fmt.Sprintf("%.0f B a view, after a handshake of %.1f kB", perView, handshake/1000), "", "1 kB a view", 1000 / perView})
}

// idle starts a node with a cloud of its own, and leaves it alone while all else is measured.
func (b *bench) idle() (finish func()) {
	edge := b.quietNode("idle", b.Cloud())
	direct, directLink := b.direct()
	for resource := range strings.FieldsSeq(tenResources) {
		b.count(direct, "/api/v1/namespaces/kube-public/"+resource+"?allowWatchBookmarks=true")
	}
	b.Get(edge.API.As(b.token), "/apis")
	time.Sleep(time.Second)
	began, bytes, directBytes, commits := time.Now(), edge.Link.Bytes(), directLink.Bytes(), b.Metric(edge.Admin, "metarelay_edge_store_commits_total")
	return func() {
		time.Sleep(time.Until(began.Add(*idleTime)))
		elapsed := time.Since(began)
		daily := func(bytes int64) float64 { return float64(bytes) / 1e6 * 24 / elapsed.Hours() }
		used := daily(edge.Link.Bytes() - bytes)
		b.report(row{"Idle, ten quiet views with watchers", fmt.Sprintf("%.2f MB a day", used), fmt.Sprintf("%.1f MB a day", daily(directLink.Bytes()-directBytes)), "2 MB a day", 2 / used})
		commits = b.Metric(edge.Admin, "metarelay_edge_store_commits_total") - commits
		b.report(row{"Idle commits", fmt.Sprintf("%.0f in %.1f minutes", commits, elapsed.Minutes()), "", "1 in ten minutes", max(elapsed.Minutes()/10, 1) / max(commits, 1)})
	}
}
