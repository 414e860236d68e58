package bench

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/simnode"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

// member is a simulated node.
type member struct {
	identity *simnode.Identity
	node     *simnode.Node
	views    []*simnode.View
	holds    []*protocol.Hold
}

func each[T any](items []T, atOnce int, do func(int, T) error) error {
	var all errgroup.Group
	all.SetLimit(atOnce)
	for i, item := range items {
		all.Go(func() error { return do(i, item) })
	}
	return all.Wait()
}

// enrol joins nodes and gets their grants at a replica of its own, so that the measured one keeps its default rate.
func (b *bench) enrol(prefix string, count int, reviews func(name string) []*protocol.Review) []*member {
	ctx, desk := b.T.Context(), b.Cloud("--kube-api-qps=100000", "--kube-api-burst=100000")
	defer desk.Kill()
	token, err := desk.Command(ctx, "token", "create")
	b.Must(err)
	b.Until("the token to be known", func() bool { _, err := simnode.Join(ctx, desk.Address, token, prefix); return err == nil })
	members := make([]*member, count)
	b.Must(each(members, 16, func(i int, _ *member) (err error) {
		m, name := &member{}, fmt.Sprint(prefix, "-", i)
		if m.identity, err = simnode.Join(ctx, desk.Address, token, name); err != nil {
			return err
		}
		node, err := m.identity.Dial(ctx, desk.Address)
		if err != nil {
			return err
		}
		defer node.Close()
		for _, review := range reviews(name) {
			verdict, err := node.Review(ctx, review)
			if err != nil || verdict.Grant == nil {
				return fmt.Errorf("no grant for %v: %w", review.Scope, err)
			}
			m.views, m.holds = append(m.views, &simnode.View{Scope: review.Scope, Grant: verdict.Grant}), append(m.holds, &protocol.Hold{Grant: verdict.Grant, Verbs: verdict.Verbs})
		}
		members[i] = m
		return nil
	}))
	return members
}

// connect does what a real node does on each connection, and gives an attempt as long as that would.
func (m *member) connect(ctx context.Context, cloud *relay.Cloud) (err error) {
	for range 8 {
		attempt, cancel := context.WithTimeout(ctx, 14*time.Second)
		m.node, err = m.identity.Dial(attempt, cloud.Address)
		if cancel(); err == nil {
			break
		}
		time.Sleep(time.Second)
	}
	if err != nil {
		return err
	}
	m.node.Open(protocol.Encode(&protocol.Discover{}), func(stream uint64, _ protocol.Encoded) { m.node.Send(stream, &protocol.Cancel{}) })
	for _, hold := range m.holds {
		m.node.Open(protocol.Encode(hold), func(uint64, protocol.Encoded) {})
	}
	return each(m.views, 16, func(_ int, view *simnode.View) error { return m.node.Subscribe(ctx, view) })
}

func (b *bench) connect(members []*member, cloud *relay.Cloud, atOnce int) {
	b.Must(each(members, atOnce, func(_ int, m *member) error { return m.connect(b.T.Context(), cloud) }))
}

func disconnect(members []*member) {
	for _, m := range members {
		m.node.Close()
	}
}

func (b *bench) as(scope protocol.Scope) *protocol.Review {
	scope.Version = "v1"
	return &protocol.Review{Token: b.token, Verb: "list", Scope: scope}
}

func (b *bench) listeners() {
	const events = 1000
	b.Create(b.Path("pods"), `{"metadata":{"name":"wanted"},"spec":{"nodeName":"wanting","containers":[{"name":"c","image":"i"}]}}`)
	defer b.Delete(b.Path("pods/wanted"))
	onNode := func(name string) protocol.Scope {
		return protocol.Scope{Version: "v1", Resource: "pods", Fields: "spec.nodeName=" + name}
	}
	var clouds [2]*relay.Cloud
	var wanting [2]*simnode.View
	for i, others := range []int{100, 10_000} {
		members := b.enrol(fmt.Sprint("listeners", i), 5, func(string) []*protocol.Review { return []*protocol.Review{b.as(onNode("wanting"))} })
		for n, m := range members[1:] {
			grant := m.views[0].Grant
			m.views = nil
			for v := range others / 4 {
				m.views = append(m.views, &simnode.View{Scope: onNode(fmt.Sprint("other-", n, "-", v)), Grant: grant})
			}
		}
		clouds[i], wanting[i] = b.Cloud(), members[0].views[0]
		defer clouds[i].Kill()
		b.connect(members, clouds[i], 5)
		defer disconnect(members)
	}
	// Both clouds get the same events at the same time.
	var few, many time.Duration
	few = clouds[0].CPUDuring(func() {
		many = clouds[1].CPUDuring(func() {
			for e := range events {
				b.Patch(b.Path("pods/wanted"), `{"metadata":{"annotations":{"n":"%d"}}}`, e)
			}
			b.Until("the events", func() bool { return wanting[0].Changes() == events && wanting[1].Changes() == events })
		})
	})
	b.report(row{"Cloud CPU for one node's event, beside 10,000 listeners", fmt.Sprintf("%d µs, %.2f times", many.Microseconds()/events, float64(many)/float64(few)),
		fmt.Sprintf("%d µs beside 100", few.Microseconds()/events), "1.2 times", 1.2 * float64(few) / float64(many)})
}

func (b *bench) fanOut() {
	const nodes, events = 1000, 100
	b.Create(b.Path("podtemplates"), `{"metadata":{"name":"shared"},"template":%s}`, workload.Pod(b.random, 0))
	// Each event is awaited, so that neither side saves by sending several at once.
	write := func(await func(int)) {
		for e := range events {
			b.Patch(b.Path("podtemplates/shared"), `{"metadata":{"annotations":{"n":%q}}}`, workload.Word(b.random, 12))
			await(e + 1)
		}
	}
	alone := b.Plane.APIServer.CPUDuring(func() { write(func(int) {}) })
	watchers := make([]*counter, nodes)
	for i := range watchers {
		c := api.New(b.Cluster.URL, b.token)
		defer c.HTTP.CloseIdleConnections()
		watchers[i] = b.count(c, b.Path("podtemplates"))
	}
	baseline := b.Plane.APIServer.CPUDuring(func() { write(func(n int) { b.awaitLines(n, watchers...) }) }) - alone
	stopAll(watchers)

	members := b.enrol("fanout", nodes, func(string) []*protocol.Review {
		return []*protocol.Review{b.as(protocol.Scope{Resource: "podtemplates", Namespace: b.Namespace})}
	})
	cloud := b.Cloud("--controllers=*,-node-status")
	defer cloud.Kill()
	b.connect(members, cloud, 16)
	defer disconnect(members)
	used := cloud.CPUDuring(func() {
		write(func(n int) {
			for _, m := range members {
				for m.views[0].Changes() < n && m.node.Connected() {
					time.Sleep(time.Millisecond)
				}
			}
		})
	})
	perEvent := func(d time.Duration) string { return fmt.Sprintf("%.1f µs", float64(d.Microseconds())/nodes/events) }
	b.report(row{"Cloud CPU a delivered event, 1,000 nodes", perEvent(used), perEvent(baseline) + " in the apiserver", "below the apiserver's", float64(baseline) / float64(used)})
}

func (b *bench) fleet() {
	const nodes, space, qps = 5000, "fleet", 200
	b.Create("/api/v1/namespaces", `{"metadata":{"name":%q}}`, space)
	b.CreateMany("/api/v1/namespaces/"+space+"/services", 20, func(i int) string { return workload.Service(b.random, i) })
	members := b.enrol(space, nodes, func(name string) []*protocol.Review {
		return []*protocol.Review{
			b.as(protocol.Scope{Resource: "services", Namespace: space}), b.as(protocol.Scope{Resource: "configmaps", Namespace: space}),
			b.as(protocol.Scope{Group: "discovery.k8s.io", Resource: "endpointslices", Namespace: space}),
			{AsNode: true, Verb: "list", Scope: protocol.Scope{Version: "v1", Resource: "pods", Fields: "spec.nodeName=" + name}},
			{AsNode: true, Verb: "list", Scope: protocol.Scope{Version: "v1", Resource: "nodes", Fields: "metadata.name=" + name}},
		}
	})
	b.cloud.Kill()
	defer b.Start(b.cloud.Process)
	watches := func() float64 {
		return b.Metric(b.Cluster, "apiserver_longrunning_requests", `resource="endpointslices"`, `verb="WATCH"`)
	}
	cloud := b.Cloud()
	defer cloud.Kill()
	watching := watches()
	b.connect(members[:1], cloud, 1)
	before := cloud.ResidentMiB()
	b.connect(members[1:], cloud, 16)
	time.Sleep(5 * time.Second)
	perNode, watching := (cloud.ResidentMiB()-before)*1024/nodes, watches()-watching
	b.report(row{"Cloud memory, 5,000 nodes with five views each", fmt.Sprintf("%.0f KiB a node; %.0f apiserver watch a resource", perNode, watching), "5,000 watches a resource",
		"150 KiB, one watch", min(150/perNode, map[bool]float64{true: 100, false: 0.5}[watching == 1])})

	cloud.Kill()
	disconnect(members)
	b.DoMany(5, http.MethodPost, func(i int) (string, string) {
		return "/api/v1/namespaces/" + space + "/services", workload.Service(b.random, 20+i)
	})
	calls := func() float64 { return b.Metric(b.Cluster, "apiserver_request_total") }
	called := calls()
	took := timed(func() {
		b.Start(cloud.Process)
		b.connect(members, cloud, nodes)
	})
	called = calls() - called
	defer disconnect(members)
	time.Sleep(protocol.SilenceLimit + time.Second)
	b.Must(each(members, 1, func(i int, m *member) error {
		return site.Expect(m.node.Connected(), "node %d missed its heartbeats", i)
	}))
	b.report(row{"All 5,000 reconnect at once, to a restarted cloud",
		fmt.Sprintf("%.1f s; no link lost; peak %.0f MiB; %.0f apiserver calls", took.Seconds(), cloud.PeakMiB(), called), "",
		fmt.Sprintf("60 s; %d calls a second after a burst of %d", qps, 2*qps), min(60/took.Seconds(), (qps*took.Seconds()+2*qps)/called)})
}
