package bench

import (
	"fmt"
	"strings"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

// watchNames makes Secrets with random names, and a node whose caller watches each on a right of its own.
func (b *bench) watchNames(cloud *relay.Cloud, node string, count int) (*relay.Edge, api.Client, []string) {
	names, uris := make([]string, count), make([]string, count)
	for i := range names {
		names[i] = "secret-" + workload.Word(b.random, 10)
		uris[i] = b.Path("secrets") + "?fieldSelector=metadata.name%3D" + names[i]
	}
	b.CreateMany(b.Path("secrets"), count, func(i int) string {
		return fmt.Sprintf(`{"metadata":{"name":%q},"data":{"value":%q}}`, names[i], workload.Noise(b.random, 100))
	})
	account := b.Account(node)
	b.Allow(account.User, false, site.Rule("", "secrets", site.ReadAll, names...))
	edge := b.Edge(cloud, node)
	b.AwaitCode(edge.API.As(account.Token), uris[0], 200)
	for _, uri := range uris {
		b.count(edge.API.As(account.Token), uri)
	}
	return edge, b.Cluster.As(account.Token), uris
}

func (b *bench) reconnect() {
	const names, target = 512, 30_000
	edge, caller, uris := b.watchNames(b.cloud, "names", names)
	defer edge.Kill()
	rejoin := func() float64 {
		return crossing(edge.Link, func() {
			b.Mend(edge)
			b.AwaitMetric(edge.Admin, names, "metarelay_edge_views", "live")
		}).ip
	}
	b.Cut(edge)
	same := rejoin()
	b.Cut(edge)
	b.Crash(b.cloud.Process)
	restarted := rejoin()

	direct, directLink := b.ClusterBehindLink()
	version := b.Get(b.Cluster, b.Path("secrets")+"?limit=1").Version()
	baseline := crossing(directLink, func() {
		for _, uri := range uris {
			b.Watch(direct.As(caller.Token), api.Query(uri, "watch=true&resourceVersion=%d", version))
		}
	})
	directLink.Cut()
	b.report(row{"Reconnect with 512 name watches, nothing changed", fmt.Sprintf("%.1f kB; %.1f kB to a restarted cloud", same/1000, restarted/1000),
		fmt.Sprintf("%.0f kB to resume them", baseline.ip/1000), "30 kB, go for 10", target / max(same, restarted)})
}

// outage has a cluster of its own, to take its apiserver down.
func (b *bench) outage() {
	const watches, noticeTime, period = 100, 15 * time.Second, time.Minute
	own := b.apart()
	defer own.Plane.Stop()
	cloud := own.Cloud()
	defer cloud.Kill()
	edge, _, _ := own.watchNames(cloud, "outage", watches)
	defer edge.Kill()
	hourly := func() float64 {
		time.Sleep(noticeTime)
		return crossing(edge.Link, func() { time.Sleep(period) }).ip / period.Hours()
	}
	idle := hourly()
	own.Plane.APIServer.Kill()
	down := hourly()
	own.Must(site.Expect(strings.Contains(cloud.Output(), "The apiserver is down"), "the cloud has not noticed"))
	b.report(row{"The apiserver is down, with 100 watches open", fmt.Sprintf("%.0f kB an hour, %.2f times idle", down/1000, down/idle), "", "twice idle", 2 * idle / down})
}
