//go:build linux && node

package node

import (
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/site"
)

var idleTime = flag.Duration("idle", 0, "how long TestCost measures the idle nodes; without it, that test is skipped")

// twins are two nodes with the same pods. One is behind its edge, and one talks straight to the apiserver.
type twins struct {
	*realnode.Cluster
	relayed, direct shop
}

// cost is the IP bytes of each.
type cost struct{ relayed, direct float64 }

func (c cost) times(factor float64) cost { return cost{c.relayed * factor, c.direct * factor} }

func (c cost) share() float64 { return c.direct / c.relayed }

// TestCost is the benchmark of a real node. docs/performance.md has the method.
func TestCost(t *testing.T) {
	if *idleTime == 0 {
		t.Skip("make bench-node runs it")
	}
	realnode.Run(t, func(sandbox *realnode.Sandbox) {
		pair := startTwins(sandbox)
		fmt.Print("\n| Work | metarelay | Twin | Target | |\n|---|---|---|---|---|\n")
		idle := pair.measureIdle()
		pair.measureLease()
		pair.measureJobs()
		pair.measureOutage(idle)
		fmt.Print("\n", pair.relayed.shell("metarelay-edge status"))
	})
}

func startTwins(sandbox *realnode.Sandbox) twins {
	c := sandbox.StartCluster(realnode.Options{Shops: []string{"shop-a", "shop-b"}, Metered: true})
	pair := twins{c, shopOf(c.T, c, c.Shops[0]), shopOf(c.T, c, c.Shops[1])}
	c.InstallCloud()
	c.StartDNS()
	one := *c
	one.Shops = c.Shops[:1]
	one.InstallEdges()
	pair.relayed.shell("metarelay-edge kubelet attach")
	// After a boot, kube-proxy and DNS are behind the edge too.
	for _, s := range shopsOf(c) {
		s.cyclePower()
	}
	c.AwaitLink(pair.relayed.node, true)
	for _, s := range shopsOf(c) {
		c.StartPod(s.node, s.nameOf("first"), "sleep 100000")
		c.StartPod(s.node, s.nameOf("second"), "sleep 100000")
		s.Await("every pod to be ready", func() error { return expectReady(s.pods("")) })
	}
	const settleTime = time.Minute
	time.Sleep(settleTime)
	return pair
}

func (pair twins) during(work func()) cost {
	used := func(s shop) float64 {
		bytes, err := s.node.IPBytes(s.T.Context())
		s.Must(err)
		return float64(bytes)
	}
	before := cost{used(pair.relayed), used(pair.direct)}
	work()
	return cost{used(pair.relayed) - before.relayed, used(pair.direct) - before.direct}
}

// hourly leaves the nodes alone for a time.
func (pair twins) hourly(d time.Duration) cost {
	return pair.during(func() { time.Sleep(d) }).times(1 / d.Hours())
}

func printRow(work, relayed, direct, target string, met bool) {
	verdict := map[bool]string{true: "met", false: "MISSED"}[met]
	fmt.Printf("| %s | %s | %s | %s | %s |\n", work, relayed, direct, target, verdict)
}

func (pair twins) measureIdle() (hourly cost) {
	written := pair.relayed.edgeWrites()
	hourly = pair.hourly(*idleTime)
	dailyMB := (pair.relayed.edgeWrites() - written) / 1e6 * 24 / idleTime.Hours()
	monthlyMB := hourly.times(30 * 24 / 1e6)
	printRow("Idle, with kube-proxy, CoreDNS and two pods",
		fmt.Sprintf("%.0f kB an hour, %.0f MB a month, 1/%.1f", hourly.relayed/1000, monthlyMB.relayed, hourly.share()),
		fmt.Sprintf("%.0f kB an hour, %.0f MB a month", hourly.direct/1000, monthlyMB.direct), "1/8, go for 1/12", hourly.share() >= 8)
	printRow("The edge's disk writes meanwhile", fmt.Sprintf("%.1f MB a day", dailyMB), "", "50 MB, go for 10", dailyMB <= 50)
	return hourly
}

func (s shop) edgeWrites() float64 {
	line := s.shell("grep ^write_bytes /proc/$(systemctl show --property=MainPID --value " + realnode.EdgeUnit + ")/io")
	bytes, err := strconv.ParseFloat(strings.TrimSpace(strings.TrimPrefix(line, "write_bytes:")), 64)
	s.Must(err)
	return bytes
}

// measureLease takes all that crosses from one renewal to the next. The median leaves out the periods in which more happens.
func (pair twins) measureLease() {
	const periods = 15
	awaitQuiet := func() {
		pair.relayed.awaitRenewal()
		time.Sleep(time.Second)
	}
	awaitQuiet()
	var relayed, direct []float64
	for range periods {
		period := pair.during(awaitQuiet)
		relayed = append(relayed, period.relayed)
		direct = append(direct, period.direct)
	}
	slices.Sort(relayed)
	slices.Sort(direct)
	median := cost{relayed[periods/2], direct[periods/2]}
	printRow("From one Lease renewal to the next", fmt.Sprintf("%.0f B", median.relayed), fmt.Sprintf("%.0f B", median.direct), "300 B, go for 240", median.relayed <= 300)
}

func (pair twins) measureJobs() {
	const jobs, lastWords = 30, 10 * time.Second
	path := "/apis/batch/v1/namespaces/" + pair.Namespace + "/jobs"
	used := pair.during(func() {
		for range jobs {
			for _, n := range pair.Shops {
				pair.Create(path, `{"metadata":{"generateName":"job-"},"spec":{"template":{"spec":{"restartPolicy":"Never",
					"nodeSelector":{"kubernetes.io/hostname":%q},"containers":[{"name":"main","image":%q,"command":["sleep","3"]}]}}}}`, n.Name, realnode.Image)
			}
		}
		pair.Await("the Jobs to complete", func() error {
			done := pair.Get(pair.Cluster.Cluster, path).Get("items.#(status.succeeded==1)#|#").Int()
			return site.Expect(done == 2*jobs, "%d have", done)
		})
		time.Sleep(lastWords)
	})
	printRow("Thirty Jobs' pods, from creation to completion", fmt.Sprintf("%.0f kB, 1/%.1f", used.relayed/1000, used.share()),
		fmt.Sprintf("%.0f kB", used.direct/1000), "1/6, go for 1/10", used.share() >= 6)
}

func (pair twins) measureOutage(idle cost) {
	const noticeTime, outage = 30 * time.Second, 3 * time.Minute
	pair.Plane.APIServer.Kill()
	time.Sleep(noticeTime)
	hourly := pair.hourly(outage)
	ratio := hourly.relayed / idle.relayed
	printRow("The apiserver is down", fmt.Sprintf("%.0f kB an hour, %.2f times idle", hourly.relayed/1000, ratio),
		fmt.Sprintf("%.0f kB an hour", hourly.direct/1000), "twice idle", ratio <= 2)
}
