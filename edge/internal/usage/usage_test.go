package usage

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/seal"
)

type rig struct {
	*Ledger
	dir   *datadir.Dir
	meter Meter
	now   time.Time
	sure  bool
}

func newRig(t *testing.T) *rig {
	r := &rig{dir: datadir.Peek(t.TempDir(), seal.Key{}), now: time.Date(2030, 1, 30, 23, 0, 0, 0, time.UTC), sure: true}
	r.load()
	return r
}

func (r *rig) load() {
	r.Ledger = Load(r.dir, &r.meter, func() (time.Time, bool) { return r.now, r.sure })
}

func (r *rig) restart(t *testing.T) {
	stopped, stop := context.WithCancel(t.Context())
	stop()
	if err := r.Run(stopped); err != nil {
		t.Fatal(err)
	}
	r.load()
}

func (r *rig) spend(account Account, estimate int, metered int64) {
	r.Charge(account, estimate)
	r.meter.bytes.Add(metered)
	r.Report()
}

func (r *rig) expect(t *testing.T, today, month int64) {
	t.Helper()
	report := r.Report()
	for _, p := range []Period{report.Today, report.Month} {
		for _, table := range []Table{p.ByView, p.ByCaller} {
			left := p.Bytes
			for _, bytes := range table {
				left -= bytes
			}
			if left != 0 || len(table) > maxRows {
				t.Errorf("a table of %d rows leaves out %d bytes", len(table), left)
			}
		}
	}
	if report.Today.Bytes != today || report.Month.Bytes != month {
		t.Errorf("got %+v, want %d today and %d this month", report, today, month)
	}
}

func TestDaysAndMonthsEndByASureClockAndOutlastARestart(t *testing.T) {
	r := newRig(t)
	r.spend(Account{"/pods", "till"}, 100, 130)
	r.spend(Account{"/pods", "clerk"}, 100, 70)
	r.restart(t)
	if got := fmt.Sprint(r.Report().Today.ByView, r.Report().Today.ByCaller); got != "map[(the link itself):30 /pods:170] map[(metarelay-edge):30 clerk:70 till:100]" {
		t.Error(got)
	}
	began := r.now
	r.sure = false
	for wrong, want := range map[time.Time]int64{began.AddDate(5, 0, 0): 0, time.Unix(0, 0): 200} {
		r.now = wrong
		r.expect(t, want, want)
	}
	r.now, r.sure = began.Add(2*time.Hour), true
	r.spend(Link, 0, 1)
	r.expect(t, 1, 201)
	r.now = began.AddDate(0, 0, 2)
	r.expect(t, 0, 0)
}

func TestBytesCountWhileAnUnsureClockSaysThatTheMonthIsOver(t *testing.T) {
	for name, c := range map[string]struct {
		daysLater int
		want      int64
	}{"it is right": {3, 30}, "it is wrong": {0, 230}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			began := r.now
			r.spend(Link, 0, 200)
			r.now, r.sure = began.AddDate(0, 0, 3), false
			r.spend(Link, 0, 30)
			r.restart(t)
			r.expect(t, 30, 30)
			r.now, r.sure = began.AddDate(0, 0, c.daysLater), true
			r.expect(t, c.want, c.want)
		})
	}
}

func TestNamesThatAreNoTextStillAddUpAfterARestart(t *testing.T) {
	r := newRig(t)
	r.spend(Account{"\xff", "\xff"}, 1, 1)
	r.spend(Account{"\xfe", "\xfe"}, 2, 2)
	r.restart(t)
	r.expect(t, 3, 3)
}

func TestCountsThatCouldNotBeStoredAreStoredAtTheStop(t *testing.T) {
	r := newRig(t)
	obstacle := r.dir.Path(datadir.Usage + ".new")
	if err := os.Mkdir(obstacle, 0o700); err != nil {
		t.Fatal(err)
	}
	r.spend(Link, 0, saveBytes)
	r.save(saveBytes)
	if err := os.Remove(obstacle); err != nil {
		t.Fatal(err)
	}
	r.restart(t)
	r.expect(t, saveBytes, saveBytes)
}

func TestManyNamesKeepTheLargestAndTheSum(t *testing.T) {
	r := newRig(t)
	r.spend(Account{"large", "large"}, 1000, 1000)
	for i := range 3 * maxRows {
		r.spend(Account{fmt.Sprint(i), fmt.Sprint(i)}, 1, 1)
	}
	r.expect(t, 1000+3*maxRows, 1000+3*maxRows)
	if r.Report().Month.ByView["large"] != 1000 {
		t.Error("the largest is gone")
	}
}

func TestDamagedFileCountsFromZero(t *testing.T) {
	r := newRig(t)
	if err := os.WriteFile(r.dir.Path(datadir.Usage), []byte(`{"day":{"bytes":5},"month":[`), 0o600); err != nil {
		t.Fatal(err)
	}
	r.load()
	r.spend(Link, 0, 7)
	r.expect(t, 7, 7)
}

func TestMeterCountsHeadersAndClosedConnections(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		if peer, err := listener.Accept(); err == nil {
			_, _ = peer.Write(make([]byte, 1000))
			_ = peer.Close()
		}
	}()
	var meter Meter
	conn, err := meter.Through(new(net.Dialer).DialContext)(t.Context(), "tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	_, _ = io.Copy(io.Discard, conn)
	_ = conn.Close()
	least := int64(1000)
	if runtime.GOOS == "linux" {
		least += 4 * headersV4
	}
	if counted := meter.Take(); counted < least || counted > 1000+10*headersV4 || meter.Take() != 0 || len(meter.open) > 0 {
		t.Errorf("%d bytes are counted, and %d connections kept", counted, len(meter.open))
	}
}
