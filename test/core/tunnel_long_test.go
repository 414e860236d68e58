//go:build core

package core

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/fakekubelet"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// noise is bytes that do not compress, and are the same each time.
func noise(size int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), size) }

// expectNoise reads that many bytes.
func expectNoise(from io.Reader, size int64) error {
	got, want := sha256.New(), sha256.New()
	_, _ = io.Copy(want, noise(size))
	if _, err := io.CopyN(got, from, size); err != nil {
		return err
	}
	return site.Expect(bytes.Equal(got.Sum(nil), want.Sum(nil)), "other bytes came than were sent")
}

func echoes(conn io.ReadWriter, size int64) error {
	go func() { _, _ = io.Copy(conn, noise(size)) }()
	return expectNoise(conn, size)
}

func tryExec(s *site.Site, c api.Client) (*api.Conn, api.Answer) {
	return c.Upgrade(s.T.Context(), http.MethodPost, s.Path("pods/p/exec?command=cat&stdin=true&stdout=true"), "SPDY/3.1")
}

func openExec(s *site.Site, c api.Client) *api.Conn {
	s.T.Helper()
	conn, answer := tryExec(s, c)
	s.Must(site.Expect(answer.Code == http.StatusSwitchingProtocols, "the upgrade got %s", answer))
	// A loaded machine may need longer for a large copy than for a request.
	s.Must(conn.SetDeadline(time.Now().Add(10 * time.Minute)))
	return conn
}

// tunnelled is a relay to a kubelet, with a watch that shows whether views still move.
type tunnelled struct {
	*site.Site
	cloud *relay.Cloud
	edge  *relay.Edge
	watch *api.Watch
}

func newTunnelled(t *testing.T, kubelet func(net.Conn)) tunnelled {
	s := newSite(t)
	cloud := newCloud(s)
	edge := s.Edge(cloud, "edge")
	fakekubelet.Start(s, edge.Name, "p", fakekubelet.Raw(kubelet))
	s.ConfigMap("a")
	return tunnelled{s, cloud, edge, s.Watch(edge.API, s.Path("configmaps"))}
}

// expectUnharmed checks that a write goes up and its event comes down, on the first link, and that nothing was shed.
func (r tunnelled) expectUnharmed() {
	r.T.Helper()
	version := r.Do(r.edge.API, http.MethodPatch, r.Path("configmaps/a"), fmt.Sprintf(`{"data":{"value":"%d"}}`, rand.Int())).Version()
	r.Until("the event", func() bool {
		changes := r.watch.Changes()
		return len(changes) > 0 && changes[len(changes)-1].Version == version
	})
	if drops := r.Metric(r.cloud.Admin, "metarelay_cloud_drops_total") + r.Metric(r.edge.Admin, "metarelay_edge_drops_total"); drops != 0 {
		r.T.Fatalf("%v links or backlogs were dropped", drops)
	}
}

// awaitQuiet waits until every buffer on the way is full.
func awaitQuiet(s *site.Site, edge *relay.Edge) {
	s.Until("the link to fall quiet", func() bool { return crossing(edge, func() { time.Sleep(time.Second) }) < 1000 })
}

func (r tunnelled) expectGrowthUnder(mib float64, do func()) {
	r.T.Helper()
	cloud, edge := r.cloud.ResidentMiB(), r.edge.ResidentMiB()
	do()
	cloud, edge = r.cloud.PeakMiB()-cloud, r.edge.PeakMiB()-edge
	if r.T.Logf("the cloud grew by %.0f MiB, and the edge by %.0f", cloud, edge); max(cloud, edge) > mib {
		r.T.Errorf("that is over %v", mib)
	}
}

func TestLargeCopyWithAStalledReaderHarmsNoViewAndArrivesWhole(t *testing.T) {
	const size = 256 << 20
	r := newTunnelled(t, fakekubelet.Echo)
	r.expectGrowthUnder(40, func() {
		conn := openExec(r.Site, r.edge.API)
		// With nobody reading the echo, the kubelet stops reading too.
		go func() { _, _ = io.Copy(conn, noise(size)) }()
		awaitQuiet(r.Site, r.edge)
		r.expectUnharmed()
		r.Must(echoes(openExec(r.Site, r.edge.API), 1<<20))
		r.Must(expectNoise(conn, size))
		r.expectUnharmed()
	})
}

func TestCopiesOnASlowLinkHarmNoView(t *testing.T) {
	r := newTunnelled(t, fakekubelet.Echo)
	// Their windows grow first, as far as they can.
	var conns []*api.Conn
	for range 32 {
		conns = append(conns, openExec(r.Site, r.edge.API))
		r.Must(echoes(conns[len(conns)-1], 1<<20))
	}
	r.edge.Link.Set(faultlink.Conditions{Delay: 50 * time.Millisecond, BitsPerSecond: 2_000_000})
	var copies errgroup.Group
	var done atomic.Int32
	for _, conn := range conns {
		copies.Go(func() error {
			defer done.Add(1)
			return echoes(conn, 1<<20)
		})
	}
	before := r.edge.Link.Bytes()
	r.Until("the copies to be under way", func() bool { return r.edge.Link.Bytes()-before > 2<<20 })
	r.expectUnharmed()
	r.Must(site.Expect(done.Load() == 0, "the event waited for a copy to end"))
	r.edge.Link.Mend()
	r.Must(copies.Wait())
	r.expectUnharmed()
}

func TestStalledTunnelsAreBoundedAndHoldUpNoStop(t *testing.T) {
	var open atomic.Int32
	r := newTunnelled(t, func(conn net.Conn) {
		open.Add(1)
		defer open.Add(-1)
		_, _ = io.Copy(conn, noise(1<<40))
	})
	// The kernel buffers megabytes for each, so only a few are stalled.
	stall := func() (conns []*api.Conn) {
		for range 8 {
			conn := openExec(r.Site, r.edge.API)
			go func() { _, _ = io.Copy(conn, noise(1<<40)) }()
			conns = append(conns, conn)
		}
		awaitQuiet(r.Site, r.edge)
		return conns
	}
	awaitEnded := func(conns []*api.Conn) {
		for _, conn := range conns {
			_ = conn.SetDeadline(time.Now().Add(site.Patience))
			_, err := io.Copy(io.Discard, conn)
			r.Must(site.Expect(!errors.Is(err, os.ErrDeadlineExceeded), "a tunnel did not end"))
		}
		r.Until("the kubelet's connections to end", func() bool { return open.Load() == 0 })
	}
	var conns []*api.Conn
	r.expectGrowthUnder(60, func() { conns = stall() })
	r.expectUnharmed()
	r.Must(r.edge.Stop())
	awaitEnded(conns)

	r.Start(r.edge.Process)
	r.AwaitOnline(r.edge)
	conns = stall()
	r.Must(r.cloud.Stop())
	awaitEnded(conns)
}

func TestTunnelsCountAsForwardedRequestsUntilTheyClose(t *testing.T) {
	r := newTunnelled(t, fakekubelet.Echo)
	var conns []*api.Conn
	r.expectGrowthUnder(60, func() {
		for range 256 {
			conns = append(conns, openExec(r.Site, r.edge.API))
		}
	})
	_, refused := tryExec(r.Site, r.edge.API)
	r.ExpectStatus(refused, http.StatusTooManyRequests, "256 forwarded requests")
	for _, conn := range conns {
		r.Must(conn.Close())
	}
	for range conns {
		r.Eventually("a tunnel's place to be free", func() error {
			_, answer := tryExec(r.Site, r.edge.API)
			return site.Expect(answer.Code == http.StatusSwitchingProtocols, "got %s", answer)
		})
	}
}

// The apiserver closes both directions when one ends, so a server in front of it shows what the relay does.
func TestEitherDirectionOfATunnelOutlastsTheOther(t *testing.T) {
	const size = 3 << 20
	s := newSite(t)
	heard := make(chan error, 1)
	expectAll := func(conn io.Reader) error {
		err := expectNoise(conn, size)
		_, end := conn.Read(make([]byte, 1))
		return errors.Join(err, site.Expect(errors.Is(end, io.EOF), "the end is %v", end))
	}
	sayAll := func(conn net.Conn) {
		_, _ = io.Copy(conn, noise(size))
		_ = (&api.Conn{Conn: conn}).CloseWrite()
	}
	mux := http.NewServeMux()
	mux.Handle("/", toApiserver(s))
	mux.Handle("/listens-first", fakekubelet.Raw(func(conn net.Conn) {
		heard <- expectAll(conn)
		sayAll(conn)
	}))
	mux.Handle("/speaks-first", fakekubelet.Raw(func(conn net.Conn) {
		sayAll(conn)
		heard <- expectAll(conn)
	}))
	edge := edgeThrough(s, mux)

	for _, c := range []api.Client{edge.API, edge.Plain} {
		conn, answer := c.Upgrade(t.Context(), http.MethodGet, "/listens-first", "SPDY/3.1")
		s.Must(site.Expect(answer.Code == http.StatusSwitchingProtocols, "the upgrade got %s", answer))
		sayAll(conn)
		s.Must(errors.Join(expectAll(conn), <-heard))

		conn, _ = c.Upgrade(t.Context(), http.MethodGet, "/speaks-first", "SPDY/3.1")
		s.Must(expectAll(conn))
		sayAll(conn)
		s.Must(errors.Join(conn.Close(), <-heard))
	}
}

func TestTunnelsKeepToTheCloudsSettings(t *testing.T) {
	s := newSite(t)
	for flag, named := range map[string]string{"--controllers=*,-forwarding": "forwarding", "--resources=configmaps": "--resources"} {
		edge := s.Edge(newCloud(s, flag), strings.Trim(named, "-"))
		_, refused := tryExec(s, edge.API)
		s.ExpectStatus(refused, http.StatusForbidden, named)
	}
}
