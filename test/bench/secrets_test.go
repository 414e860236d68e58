package bench

import (
	"flag"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/site"
)

var secretsMB = flag.Int("secrets", 1000, "megabytes of Secrets in the cluster of the secrets part")

// secrets has a cluster of its own, most of which no node wants.
func (b *bench) secrets() {
	const nodes, each, size, targetMiB = 100, 5, 100_000, 150
	own := b.apart()
	defer own.Plane.Stop()
	account := own.Account("agent")
	own.token = account.Token
	own.Allow(account.User, true, site.Rule("", "secrets", site.ReadAll))
	all := own.Bulk("secrets", "secret", max(*secretsMB*1_000_000/size, nodes*each), size)

	var next atomic.Int64
	members := own.enrol("secrets", nodes, func(string) (reviews []*protocol.Review) {
		for range each {
			name := all.Name(int(next.Add(1) - 1))
			reviews = append(reviews, own.as(protocol.Scope{Resource: "secrets", Namespace: own.Namespace, Fields: "metadata.name=" + name}))
		}
		return reviews
	})
	cloud := own.Cloud()
	defer cloud.Kill()
	// Half of the nodes are there for the first list, and the bodies of the others must be fetched after it.
	first := timed(func() { own.connect(members[:nodes/2], cloud, nodes) })
	later := timed(func() { own.connect(members[nodes/2:], cloud, nodes) })
	defer disconnect(members)

	// Each wanted Secret changes once, and as many others.
	own.DoMany(min(2*nodes*each, all.Count), http.MethodPatch, func(i int) (string, string) { return all.Path(i), `{"metadata":{"annotations":{"n":"1"}}}` })
	for _, m := range members {
		for _, view := range m.views {
			own.Until("the change to arrive", func() bool { return view.Changes() == 1 })
		}
	}
	watches := own.Metric(own.Cluster, "apiserver_longrunning_requests", `resource="secrets"`, `verb="WATCH"`, `scope="resource"`)
	own.Must(site.Expect(watches == 0, "the cloud watches %v single names", watches))
	b.report(row{fmt.Sprintf("Cloud memory, %d MB of Secrets, %d nodes that each watch five", all.Bytes()/1_000_000, nodes),
		fmt.Sprintf("peak %.0f MiB; live in %s at first, %s later", cloud.PeakMiB(), first.Round(100*time.Millisecond), later.Round(100*time.Millisecond)), "",
		fmt.Sprintf("%d MiB", targetMiB), targetMiB / cloud.PeakMiB()})
}
