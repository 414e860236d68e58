package discovery

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// A document may trail its listing, so each poll reads it until it has been read settleTime after a change.
	settleTime = 2 * time.Second
	// Otherwise it is read after maxAge, and after retryAfter if reads keep failing.
	maxAge, retryAfter = 10 * time.Minute, 30 * time.Second
	readTimeout        = 2 * time.Second
	readsAtOnce        = 8
	// maxStrikes is how many polls wait for a document in vain, while the apiserver says "not yet" or "not now".
	maxStrikes = 3
)

// leaf is a document below the root documents.
type leaf struct {
	listing
	// body is that of the last read that succeeded. It outlasts its server.
	body      []byte
	settledAt time.Time
	// triedAt is when the last read began, and dueAt when the next should at the latest.
	triedAt, dueAt time.Time
	strikes        int
}

// awaited says whether a poll has to read it. Nobody waits for a server that may be dead.
func (l *leaf) awaited() bool {
	switch {
	case l.unheard || l.strikes >= maxStrikes:
		return false
	case l.untold:
		return l.strikes > 0 || time.Since(l.triedAt) > settleTime
	}
	return l.strikes > 0 || l.triedAt.IsZero() || l.triedAt.Before(l.settledAt)
}

func (l *leaf) due() bool { return !l.awaited() && !time.Now().Before(l.dueAt) }

func (l *leaf) record(began time.Time, body []byte, err error) {
	l.triedAt = began
	if err == nil {
		l.body, l.strikes, l.dueAt = body, 0, began.Add(maxAge)
		return
	}
	pause := cluster.RetryAfter(err)
	if l.strikes > 0 {
		pause = max(pause, retryAfter)
	}
	l.dueAt = time.Now().Add(pause)
	l.strikes++
	if !apierrors.IsNotFound(err) && !apierrors.IsTooManyRequests(err) {
		l.strikes = maxStrikes
	}
}

// leaves keeps those documents. A poll reads the ones that have changed, and run the others in its own time.
type leaves struct {
	// Fixed.
	get     getter
	mayRead func(context.Context) error

	mu     sync.Mutex
	byPath map[string]*leaf
}

// follow brings the documents in line with their listings. It fails only if the apiserver wants fewer requests.
func (all *leaves) follow(ctx context.Context, listings map[string]listing) error {
	all.relist(listings)
	reads, throttled := errgroup.WithContext(ctx)
	reads.SetLimit(readsAtOnce)
	for _, path := range all.paths((*leaf).awaited) {
		reads.Go(func() error {
			if throttled.Err() != nil {
				return nil //nolint:nilerr // the read that was refused has the error
			}
			return all.read(ctx, path)
		})
	}
	return reads.Wait()
}

func (all *leaves) relist(listings map[string]listing) {
	all.mu.Lock()
	defer all.mu.Unlock()
	next := make(map[string]*leaf, len(listings))
	for path, listed := range listings {
		old := all.byPath[path]
		switch {
		case all.byPath == nil:
			next[path] = &leaf{listing: listed}
		case old == nil:
			next[path] = &leaf{listing: listed, settledAt: time.Now().Add(settleTime)}
		case old.listing != listed:
			next[path] = &leaf{listing: listed, settledAt: time.Now().Add(settleTime), body: old.body}
		default:
			next[path] = old
		}
	}
	all.byPath = next
}

func (all *leaves) paths(fits func(*leaf) bool) (paths []string) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for path, l := range all.byPath {
		if fits(l) {
			paths = append(paths, path)
		}
	}
	return paths
}

// read returns no error but a 429. If the listing changes meanwhile, the answer goes to a leaf that has been replaced.
func (all *leaves) read(ctx context.Context, path string) error {
	all.mu.Lock()
	l := all.byPath[path]
	all.mu.Unlock()
	if l == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	began := time.Now()
	d, err := all.get(ctx, path, plain)
	all.mu.Lock()
	defer all.mu.Unlock()
	l.record(began, d.Body, err)
	if apierrors.IsTooManyRequests(err) {
		return err
	}
	return nil
}

// run reads the documents that are due, until ctx ends. A 429 here may be an aggregated server's, so it ends only the round.
func (all *leaves) run(ctx context.Context) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		for _, path := range all.paths((*leaf).due) {
			if ctx.Err() != nil || all.mayRead(ctx) != nil || all.read(ctx, path) != nil {
				return
			}
		}
	}, pollEvery)
	return nil
}

func (all *leaves) documents() (documents []protocol.Document) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for path, l := range all.byPath {
		if l.body != nil {
			documents = append(documents, protocol.Document{Path: path, ContentType: plain, Body: l.body})
		}
	}
	return documents
}
