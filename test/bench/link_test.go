package bench

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/workload"
)

func (b *bench) slices() string {
	return "/apis/discovery.k8s.io/v1/namespaces/" + b.Namespace + "/endpointslices"
}

func readiness(endpoint int, ready bool) string {
	return fmt.Sprintf(`[{"op":"replace","path":"/endpoints/%d/conditions/ready","value":%v}]`, endpoint, ready)
}

func (b *bench) patchSlice(name, patch string) {
	b.Do(b.Cluster.With("Content-Type", "application/json-patch+json"), http.MethodPatch, b.slices()+"/"+name, patch)
}

func (t traffic) String() string { return fmt.Sprintf("%.0f B (%.0f of payload)", t.ip, t.payload) }

func (b *bench) updates() {
	// With the pause, each change is acknowledged alone, as it would be in life.
	const rounds, views, pause = 100, 20, 50 * time.Millisecond
	b.Create(b.slices(), "%s", workload.EndpointSlice(b.random, b.Namespace, "web"))
	edge, overlapping := b.edge("updates"), b.edge("overlapping")
	defer edge.Kill()
	defer overlapping.Kill()
	direct, directLink := b.direct()
	size := float64(b.fetch(direct.With("Accept", protobuf), b.slices()+"/web"))
	watchers, done := []*counter{b.count(edge.API, b.slices())}, 0
	reference := b.count(direct.With("Accept", protobuf), b.slices())
	defer reference.stop()
	measure := func(link *faultlink.Link, patch func(i int) string) (relayed, baseline traffic) {
		baseline = crossing(directLink, func() {
			relayed = crossing(link, func() {
				for i := range rounds {
					b.patchSlice("web", patch(i))
					done++
					b.awaitLines(done, watchers[0])
					time.Sleep(pause)
				}
			})
		})
		return relayed.per(rounds), baseline.per(rounds)
	}
	ready := func(value bool) func(int) string { return func(i int) string { return readiness(i, value) } }
	share := func(t traffic) string { return fmt.Sprintf("%s, 1/%.0f of the object", t, size/t.payload) }
	one, baseline := measure(edge.Link, ready(false))
	b.report(row{"One endpoint of 100 turns unready", share(one), fmt.Sprint(baseline, " in protobuf"), "payload 1/40, go for 1/75", size / one.payload / 40})
	replaced, baseline := measure(edge.Link, func(i int) string {
		return fmt.Sprintf(`[{"op":"replace","path":"/endpoints/%d","value":%s}]`, i, workload.Endpoint(b.random, b.Namespace))
	})
	b.report(row{"One endpoint of 100 is replaced", share(replaced), fmt.Sprint(baseline, " in protobuf"), "payload 1/40, go for 1/75", size / replaced.payload / 40})
	for len(watchers) < views {
		watchers = append(watchers, b.count(edge.API, b.slices()))
	}
	twenty, baseline := measure(edge.Link, ready(false))
	twentyDirect := fmt.Sprintf("%.0f kB, as 20 times one", views*baseline.ip/1000)
	b.report(row{"The first, with 20 local watchers", twenty.String(), twentyDirect, "as with one, within 2%", 1.02 * one.ip / twenty.ip})

	// None of these views contains another.
	var apart []*counter
	for i := range views {
		apart = append(apart, b.count(overlapping.API, fmt.Sprintf("%s?labelSelector=!absent-%d", b.slices(), i)))
	}
	b.AwaitMetric(overlapping.Admin, views, "metarelay_edge_views", "live")
	shared, _ := measure(overlapping.Link, ready(true))
	b.awaitLines(rounds, apart...)
	b.report(row{"The first, held by 20 overlapping views", fmt.Sprintf("%s, %.2f times", shared, shared.ip/one.ip), twentyDirect, "1.5 times, go for 1.1", 1.5 * one.ip / shared.ip})
}

// diskWrites has changes come alone, each with a sync of its own, and in a run that is long enough to reach the database.
func (b *bench) diskWrites() {
	const alone, syncTime, run = 3, 16 * time.Second, 1000
	b.Create(b.slices(), "%s", workload.EndpointSlice(b.random, b.Namespace, "disk"))
	edge := b.edge("disk")
	defer edge.Kill()
	w, done := b.count(edge.API, b.slices()), 0
	each := func(changes int, pause time.Duration) float64 {
		before := edge.WrittenBytes()
		for range changes {
			b.patchSlice("disk", readiness(done%100, done/100%2 == 1))
			done++
			b.awaitLines(done, w)
			time.Sleep(pause)
		}
		time.Sleep(syncTime)
		return (edge.WrittenBytes() - before) / float64(changes) / 1000
	}
	time.Sleep(syncTime)
	single := each(alone, syncTime)
	inRun := each(run, 0)
	b.report(row{"Disk written for one endpoint's change", fmt.Sprintf("%.1f kB alone; %.1f kB in a run", single, inRun), "", "16 kB, go for 8", 16 / max(single, inRun)})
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
	share := func(t traffic) string { return fmt.Sprintf("%.1f kB, 1/%.0f of the JSON", t.ip/1000, size/t.ip) }
	b.report(row{"First sync of 2,000 pods", share(sent), fmt.Sprintf("%.1f MB of JSON; %.0f kB as gzipped protobuf", size/1e6, zipped.ip/1000), "1/18", size / sent.ip / 18})

	for _, format := range []string{"application/json", protobuf} {
		var local, remote []time.Duration
		for range 21 {
			local = append(local, timed(func() { b.fetch(edge.API.With("Accept", format), pods+"?resourceVersion=0") }))
			remote = append(remote, timed(func() { b.fetch(b.Cluster.As(b.token).With("Accept", format), pods+"?resourceVersion=0") }))
		}
		faster := float64(quantile(remote, 0.5)) / float64(quantile(local, 0.5))
		name := map[bool]string{true: "protobuf", false: "JSON"}[format == protobuf]
		b.report(row{"List of them in " + name, fmt.Sprintf("%s, %.1f times as fast", ms(quantile(local, 0.5)), faster), ms(quantile(remote, 0.5)), "8 times, go for 20", faster / 8})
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
	b.report(row{"Rejoin after a cloud restart, 1% of them changed", share(sent), fmt.Sprintf("%.0f kB to list again", zipped.ip/1000), "1/100", size / sent.ip / 100})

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
	perView := crossing(edge.Link, func() {
		b.Mend(edge)
		b.AwaitMetric(edge.Admin, 10, "metarelay_edge_views", "live")
	}).minus(handshake).per(10).ip
	b.report(row{"Rejoin with nothing changed, ten views", fmt.Sprintf("%.0f B a view, after a handshake of %.1f kB", perView, handshake.ip/1000), "", "1 kB a view", 1000 / perView})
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
	began, bytes, directBytes, commits := time.Now(), trafficOf(edge.Link), trafficOf(directLink), b.Metric(edge.Admin, "metarelay_edge_store_commits_total")
	return func() {
		time.Sleep(time.Until(began.Add(*idleTime)))
		elapsed := time.Since(began)
		daily := func(t traffic) traffic { return t.per(1e6 * elapsed.Hours() / 24) }
		inWords := func(t traffic) string { return fmt.Sprintf("%.2f MB a day (%.2f of payload)", t.ip, t.payload) }
		used := daily(trafficOf(edge.Link).minus(bytes))
		b.report(row{"Idle, no kubelet, ten quiet views with watchers", inWords(used), inWords(daily(trafficOf(directLink).minus(directBytes))), "2 MB a day", 2 / used.ip})
		commits = b.Metric(edge.Admin, "metarelay_edge_store_commits_total") - commits
		b.report(row{"Idle commits", fmt.Sprintf("%.0f in %.1f minutes", commits, elapsed.Minutes()), "", "1 in ten minutes", max(elapsed.Minutes()/10, 1) / max(commits, 1)})
	}
}
