package bench

import (
	"flag"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

var largeMB = flag.Int("large", 400, "megabytes that the node of the large part holds")

const (
	largeReaders, largeObject = 4, 100_000
	largeTargetMiB            = 128
)

// encoding is one way to read a whole view.
type encoding struct {
	name, accept, query string
	// share is the least size of the answer, against that of the values in base64.
	share float64
}

var (
	encodings = []encoding{
		{"JSON", "application/json", "pretty=false", 1},
		{"indented JSON", "application/json", "pretty=true", 1},
		{"YAML", api.AsYAML, "pretty=false", 1},
		{"protobuf", api.AsProtobuf, "pretty=false", 0.75},
		{"metadata", api.AsMetadataList, "pretty=false", 0},
		{"streaming list", "application/json", api.StreamingList, 1},
	}
	// Online, a table is the apiserver's to answer.
	offlineTable = encoding{"table", api.AsTable, "pretty=false", 0}
)

// largeNode holds four views of Secrets, with default flags.
type largeNode struct {
	*site.Site
	edge  *relay.Edge
	views []site.Bulk
}

// large has a cluster of its own, so that no other part's apiserver or cloud carries its Secrets.
func (b *bench) large() {
	n := largeNode{Site: site.New(b.T, nil, b.Binaries)}
	defer n.Plane.Stop()
	cloud := n.Cloud()
	defer cloud.Kill()
	n.edge = n.Edge(cloud, "large")
	defer n.edge.Kill()
	n.fill()

	held := fmt.Sprintf("%d MB of views", *largeMB)
	took := n.readInEach(encodings)
	b.reportPeak(held+", four readers in each encoding", n.edge, took)

	n.Cut(n.edge)
	n.edge.Kill()
	start := timed(func() {
		n.Start(n.edge.Process)
		n.ExpectNames(n.edge.API, n.Path("configmaps"), "small")
	})
	took = n.readInEach(append(encodings, offlineTable))
	b.reportPeak("The same, after an offline restart", n.edge, took)
	b.report(row{"Offline start to first small read, with those stored", ms(start), "", "1 s", 1 / start.Seconds()})
}

func (b *bench) reportPeak(work string, edge *relay.Edge, took string) {
	peak := edge.PeakMiB()
	b.say(took)
	b.report(row{work, fmt.Sprintf("peak %.1f MiB", peak), "", fmt.Sprint(largeTargetMiB, " MiB"), largeTargetMiB / peak})
}

func (n *largeNode) fill() {
	n.Allow("system:serviceaccount:"+n.Namespace+":agent", false, site.Rule("", "*", site.ReadAll))
	n.edge.API = n.edge.API.As(n.Account("agent").Token)
	for i := range largeReaders {
		n.views = append(n.views, n.Bulk("secrets", fmt.Sprint("view", i), *largeMB*1_000_000/largeReaders/largeObject, largeObject))
	}
	n.ConfigMap("small")
	n.ExpectNames(n.edge.API, n.Path("configmaps"), "small")
	for _, view := range n.views {
		n.Must(n.ScanBulk(n.edge.API, view.URI, view, view.Bytes()))
		n.AwaitView(n.edge, view.URI, "live")
	}
}

// readInEach checks that the answers come from the node, and says how long they take.
func (n *largeNode) readInEach(all []encoding) string {
	forwarded, crossed := n.Forwarded(n.edge), n.edge.Link.Bytes()
	var times []string
	for _, e := range all {
		took := timed(func() { n.readAtOnce(e) })
		times = append(times, fmt.Sprintf("%s %s", e.name, took.Round(100*time.Millisecond)))
	}
	forwarded, crossed = n.Forwarded(n.edge)-forwarded, n.edge.Link.Bytes()-crossed
	n.Must(site.Expect(forwarded == 0 && crossed < 1_000_000, "%v reads were forwarded, and %d bytes crossed the link", forwarded, crossed))
	return strings.Join(times, ", ")
}

// readAtOnce has each reader read every view. Each begins with another, so that none finds what it needs in a cache.
func (n *largeNode) readAtOnce(e encoding) {
	var readers errgroup.Group
	for reader := range largeReaders {
		readers.Go(func() error {
			for i := range n.views {
				view := n.views[(reader+i)%len(n.views)]
				if err := n.ScanBulk(n.edge.API.With("Accept", e.accept), view.URI+"&"+e.query, view, int64(e.share*float64(view.Bytes()))); err != nil {
					return fmt.Errorf("%s: %w", e.name, err)
				}
			}
			return nil
		})
	}
	n.Must(readers.Wait())
}
