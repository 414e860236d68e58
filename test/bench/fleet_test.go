package bench

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/simnode"
	"github.com/metarelay/metarelay/test/internal/workload"
)

// member is a simulated node.
type member struct {
	name     string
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

var unthrottled = []string{"--kube-api-qps=100000", "--kube-api-burst=100000"}

func memberName(prefix string, number int) string { return fmt.Sprint(prefix, "-", number) }

func (b *bench) enrol(prefix string, count int, reviews func(name string) []*protocol.Review) []*member {
	return b.enrolFrom(prefix, 0, count, reviews)
}

// enrolFrom joins nodes and gets their grants at a replica of its own, so that the measured one keeps its default rate.
func (b *bench) enrolFrom(prefix string, first, count int, reviews func(name string) []*protocol.Review) []*member {
	ctx, desk := b.T.Context(), b.Cloud(unthrottled...)
	defer desk.Kill()
	token, err := desk.Command(ctx, "token", "create")
	b.Must(err)
	b.Until("the token to be known", func() bool {
		_, err := simnode.Join(ctx, desk.Address, token, memberName(prefix+"-probe", first))
		return err == nil
	})
	members := make([]*member, count)
	b.Must(each(members, 16, func(i int, _ *member) (err error) {
		name := memberName(prefix, first+i)
		m := &member{name: name}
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
			m.views = append(m.views, &simnode.View{Scope: review.Scope, Grant: verdict.Grant, Patient: true})
			m.holds = append(m.holds, &protocol.Hold{Grant: verdict.Grant, Verbs: verdict.Verbs})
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
	return m.node.Resume(ctx, m.views, m.holds)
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
	cloud := b.Cloud()
	defer cloud.Kill()
	b.connect(members, cloud, 16)
	defer disconnect(members)
	// The records of the connections are no part of an event's cost.
	b.Until("the nodes' status to be written", func() bool {
		leases := b.Get(b.Cluster, "/apis/coordination.k8s.io/v1/namespaces/"+b.SystemNamespace()+"/leases")
		return bytes.Count(leases.Body, []byte(`\"fanout-`)) >= nodes && cloud.CPUDuring(func() { time.Sleep(time.Second) }) < 50*time.Millisecond
	})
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
