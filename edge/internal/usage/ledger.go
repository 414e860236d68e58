// Package usage counts what the link has cost today and this month, by view and by caller, and keeps that across restarts.
package usage

import (
	"cmp"
	"context"
	"encoding/json"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/datadir"
)

const (
	settleEvery = 5 * time.Second
	// The counts are stored once they have grown by saveBytes, but no more often than saveEvery. A crash loses what has come since.
	saveBytes, saveEvery = 64 << 10, time.Minute
)

// Account is what some bytes are for.
type Account struct {
	// Use is a view's scope, or says what else.
	Use string
	// Caller is a user, and empty for the edge itself.
	Caller string
}

// Own is the caller of what the edge does for all of them.
const Own = "(metarelay-edge)"

// Link is the account of what no stream has carried.
var Link = Account{Use: "(the link itself)"}

// Ledger has the counts.
type Ledger struct {
	// Fixed.
	dir   *datadir.Dir
	meter *Meter
	now   func() (now time.Time, sure bool)

	// failing says that the last save has failed. It is Run's.
	failing bool

	mu sync.Mutex
	// estimates are of the bytes that have not been taken from the meter yet.
	estimates map[Account]int64
	counts    counts
	unsaved   int64
}

// Load begins anew if the stored counts cannot be read. Only a time that is sure ends a day or a month.
func Load(dir *datadir.Dir, meter *Meter, now func() (now time.Time, sure bool)) *Ledger {
	l := &Ledger{dir: dir, meter: meter, now: now, estimates: map[Account]int64{}}
	text, err := dir.Read(datadir.Usage)
	if err == nil && text != nil {
		err = json.Unmarshal(text, &l.counts)
	}
	if err != nil {
		klog.ErrorS(err, "Cannot read what the link has cost so far; counting from 0", "file", dir.Path(datadir.Usage))
		l.counts = counts{}
	}
	return l
}

// Charge notes about what some frames have cost.
func (l *Ledger) Charge(account Account, bytes int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.estimates[account] += int64(bytes)
}

// settle divides what the meter has counted among the accounts. None gets more than its estimate. The caller holds mu.
func (l *Ledger) settle() {
	l.counts.moveTo(l.now())
	left := l.meter.Take()
	l.unsaved += left
	var estimated int64
	for _, bytes := range l.estimates {
		estimated += bytes
	}
	share := min(float64(left)/float64(max(estimated, 1)), 1)
	for account, estimate := range l.estimates {
		bytes := int64(float64(estimate) * share)
		l.add(account, bytes)
		left -= bytes
	}
	l.add(Link, left)
	clear(l.estimates)
}

func (l *Ledger) add(account Account, bytes int64) {
	if bytes > 0 {
		account.Caller = cmp.Or(account.Caller, Own)
		l.counts.add(account, bytes)
	}
}

// Report returns the counts up to now.
func (l *Ledger) Report() Report {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.settle()
	return l.counts.report()
}

// Run stores the counts until ctx ends, and then once more.
func (l *Ledger) Run(ctx context.Context) error {
	tick := time.NewTicker(settleEvery)
	defer tick.Stop()
	for savedAt := (time.Time{}); ; {
		select {
		case <-ctx.Done():
			l.save(1)
			return nil
		case <-tick.C:
		}
		if time.Since(savedAt) < saveEvery {
			l.mu.Lock()
			l.settle()
			l.mu.Unlock()
		} else if l.save(saveBytes) {
			savedAt = time.Now()
		}
	}
}

// save says whether the counts had grown by enough. If the disk fails, the next save makes up for it.
func (l *Ledger) save(enough int64) bool {
	l.mu.Lock()
	l.settle()
	if l.unsaved < enough {
		l.mu.Unlock()
		return false
	}
	text, _ := json.Marshal(l.counts) //nolint:errchkjson // plain fields only
	saving := l.unsaved
	l.mu.Unlock()
	err := l.dir.Write(datadir.Usage, text)
	if err != nil && !l.failing {
		klog.ErrorS(err, "Cannot store what the link has cost; trying on", "file", l.dir.Path(datadir.Usage))
	}
	l.failing = err != nil
	if err == nil {
		l.mu.Lock()
		l.unsaved -= saving
		l.mu.Unlock()
	}
	return true
}
