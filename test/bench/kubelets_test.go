package bench

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/simnode"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

var fleetSize = flag.Int("fleet", 5000, "nodes that reconnect in the kubelets part; a fifth of them renew Leases")

const (
	// Each pod mounts a Secret and a ConfigMap of its own.
	podsEach, namedSize = 10, 1000
	fleetName           = "fleet"
	renewEvery          = 10 * time.Second
	defaultQPS          = 200
	nodeLeases          = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
)

// fleet is a cluster of simulated nodes that act as kubelets do. Its clouds have the chart's rights and flags.
type fleet struct {
	*bench
	release site.Release
	members []*member
}

func (b *bench) kubelets() {
	f := &fleet{bench: b.apart()}
	defer f.Plane.Stop()
	f.release = f.InstallChart()
	f.grow(*fleetSize / 5)
	f.certify()
	b.report(f.measureSteady()...)
	f.grow(*fleetSize)
	b.report(f.measureReconnect())
}

func (f *fleet) startCloud(flags ...string) *relay.Cloud {
	return f.CloudAs(f.release.Kubeconfig, append(flags, f.release.Args...)...)
}

func ownName(node string, pod int) string { return fmt.Sprint(node, "-", pod) }

// grow adds nodes, and what runs on them.
func (f *fleet) grow(size int) {
	first := len(f.members)
	create := func(resource string, object func(name, node string) string) {
		f.CreateMany(f.Path(resource), (size-first)*podsEach, func(i int) string {
			node := memberName(fleetName, first+i/podsEach)
			return object(ownName(node, i%podsEach), node)
		})
	}
	named := func(name, _ string) string {
		return fmt.Sprintf(`{"metadata":{"name":%q},"data":{"value":%q}}`, name, workload.Noise(f.random, namedSize))
	}
	create("secrets", named)
	create("configmaps", named)
	create("pods", func(name, node string) string { return workload.MountingPod(f.random, name, node) })
	f.members = append(f.members, f.enrolFrom(fleetName, first, size-first, f.readsOfKubelet)...)
	f.say(fmt.Sprint(size, " nodes have their rights"))
}

func (f *fleet) readsOfKubelet(node string) (reviews []*protocol.Review) {
	scopes := []protocol.Scope{
		{Resource: "pods", Fields: "spec.nodeName=" + node}, {Resource: "nodes", Fields: "metadata.name=" + node}, {Resource: "services"},
		{Group: "storage.k8s.io", Resource: "csidrivers"}, {Group: "node.k8s.io", Resource: "runtimeclasses"},
	}
	for pod := range podsEach {
		for _, resource := range []string{"secrets", "configmaps"} {
			scopes = append(scopes, protocol.Scope{Resource: resource, Namespace: f.Namespace, Fields: "metadata.name=" + ownName(node, pod)})
		}
	}
	for _, scope := range scopes {
		scope.Version = "v1"
		reviews = append(reviews, &protocol.Review{AsNode: true, Verb: "list", Scope: scope})
	}
	return reviews
}

func asKubelet(method, uri string, body []byte) *protocol.Request {
	return &protocol.Request{Method: method, URI: uri, Body: body, Header: http.Header{"Content-Type": {"application/json"}}, AsNode: true, Kubelet: true}
}

// certify has each node register and make its Lease, for which a cloud gets the node's client certificate.
func (f *fleet) certify() {
	signer, err := f.Plane.ControllerManager(f.T.Context(), f.Dir, f.Cluster, "certificatesigningrequest-signing-controller")
	f.Must(err)
	signer.Args = append(signer.Args, "--kube-api-qps=1000", "--kube-api-burst=1000")
	f.Must(signer.Launch())
	defer signer.Kill()
	desk := f.startCloud(unthrottled...)
	defer desk.Kill()
	f.Must(each(f.members, 32, func(_ int, m *member) error {
		node, err := m.identity.Dial(f.T.Context(), desk.Address)
		if err != nil {
			return err
		}
		defer node.Close()
		for _, collection := range []string{"/api/v1/nodes", nodeLeases} {
			answer, err := node.Request(f.T.Context(), asKubelet(http.MethodPost, collection, fmt.Appendf(nil, `{"metadata":{"name":%q}}`, m.name)))
			if err != nil || !answer.OK() {
				return fmt.Errorf("%s: %s: %w", collection, answer, err)
			}
		}
		return nil
	}))
}

// renew keeps a node's Lease until ctx ends.
func (m *member) renew(ctx context.Context, channel *simnode.Channel, renewed *atomic.Int64) error {
	lease, err := channel.Request(ctx, asKubelet(http.MethodGet, nodeLeases+"/"+m.name, nil))
	for tick := time.Tick(renewEvery); err == nil && lease.OK(); <-tick {
		before, _, _ := strings.Cut(string(lease.Body), `,"spec":`)
		next := fmt.Appendf(nil, `%s,"spec":{"holderIdentity":%q,"leaseDurationSeconds":40,"renewTime":%q}}`, before, m.name, time.Now().UTC().Format("2006-01-02T15:04:05.000000Z"))
		lease, err = channel.Request(ctx, asKubelet(http.MethodPut, nodeLeases+"/"+m.name, next))
		renewed.Add(1)
	}
	if ctx.Err() != nil {
		return nil //nolint:nilerr // the measurement is over
	}
	return fmt.Errorf("the Lease of %s: %s: %w", m.name, lease, err)
}

func (f *fleet) calls() float64 { return f.Metric(f.Cluster, "apiserver_request_total") }

func (f *fleet) measureSteady() []row {
	const settleTime, steadyTime = time.Minute, 2 * time.Minute
	cloud, nodes := f.startCloud("--pprof"), float64(len(f.members))
	defer cloud.Kill()
	before := cloud.ResidentMiB()
	f.connect(f.members, cloud, 16)
	defer disconnect(f.members)
	ctx, stop := context.WithCancel(f.T.Context())
	var renewed atomic.Int64
	ended := make(chan error)
	go func() {
		ended <- each(f.members, len(f.members), func(i int, m *member) error {
			time.Sleep(renewEvery * time.Duration(i) / time.Duration(nodes))
			return m.renew(ctx, m.node.Channel(), &renewed)
		})
	}()
	time.Sleep(settleTime)
	ownCalls := func() float64 { return f.calls() - float64(renewed.Load()) }
	called := ownCalls()
	used := cloud.CPUDuring(func() { time.Sleep(steadyTime) })
	called = (ownCalls() - called) / nodes / steadyTime.Minutes()
	memory := (cloud.ResidentMiB() - before) * 1024 / nodes
	watches := f.Metric(f.Cluster, "apiserver_longrunning_requests", `resource="secrets"`, `verb="WATCH"`, `scope="resource"`)
	f.Must(site.Expect(watches == 0, "the cloud watches %v single names", watches))
	stop()
	f.Must(<-ended)
	return []row{
		{fmt.Sprintf("Cloud memory, %.0f nodes that act as kubelets", nodes), fmt.Sprintf("%.0f KiB a node, above %.0f MiB", memory, before), "", "400 KiB, go for 250", 400 / memory},
		{"The cloud's own calls meanwhile", fmt.Sprintf("%.2f a node and minute", called), "", "1, go for none", 1 / called},
		{work: "Its CPU meanwhile", relay: fmt.Sprintf("%.2f of a core", used.Seconds()/steadyTime.Seconds()), target: "report"},
	}
}

func (f *fleet) measureReconnect() row {
	cloud := f.startCloud()
	defer cloud.Kill()
	f.connect(f.members, cloud, len(f.members)/4)
	cloud.Kill()
	disconnect(f.members)
	called := f.calls()
	took := timed(func() {
		f.Start(cloud.Process)
		f.connect(f.members, cloud, len(f.members))
	})
	called = f.calls() - called
	defer disconnect(f.members)
	time.Sleep(protocol.SilenceLimit + time.Second)
	f.Must(each(f.members, 1, func(i int, m *member) error {
		return site.Expect(m.node.Connected(), "node %d missed its heartbeats", i)
	}))
	return row{
		fmt.Sprintf("%d such nodes reconnect at once, to a restarted cloud", len(f.members)),
		fmt.Sprintf("%.1f s; no link lost; peak %.0f MiB; %.0f apiserver calls", took.Seconds(), cloud.PeakMiB(), called), "",
		fmt.Sprintf("60 s, go for 20; %d calls a second after a burst of %d", defaultQPS, 2*defaultQPS), min(60/took.Seconds(), (defaultQPS*took.Seconds()+2*defaultQPS)/called),
	}
}
