package uplink

import (
	"context"
	"fmt"
	"time"

	"github.com/metarelay/metarelay/edge/internal/usage"
	"github.com/metarelay/metarelay/internal/resume"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// clusterGrace is longer than the cloud takes to notice that the apiserver is back.
const clusterGrace = time.Second

// ErrClusterDown is the node's own refusal of what needs an apiserver that is down. To ask again and again would cost more than all else.
var ErrClusterDown = protocol.Unavailable.Because("the cloud cannot reach the apiserver")

// Open is OpenFor, for what the edge needs itself.
func (u *Uplink) Open(ctx context.Context, opening protocol.Frame) (*Stream, error) {
	return u.OpenFor(ctx, ownAccount(opening), opening)
}

func ownAccount(opening protocol.Frame) usage.Account {
	switch opening.(type) {
	case *protocol.Review, *protocol.Hold:
		return usage.Account{Use: "(reviews of tokens and rights)"}
	case *protocol.Confirm:
		return usage.Account{Use: "(confirmations of reads and writes)"}
	}
	return usage.Account{Use: "(discovery and certificates)"}
}

// OpenFor sends a stream's first frame, which must not change afterwards. If it fails, nothing was sent.
func (u *Uplink) OpenFor(ctx context.Context, account usage.Account, opening protocol.Frame) (*Stream, error) {
	if err := u.AwaitStart(ctx); err != nil {
		return nil, err
	}
	if err := u.checkCluster(ctx, opening); err != nil {
		return nil, err
	}
	s, frame, err := u.add(account, opening)
	if err != nil {
		return nil, err
	}
	if s.resumer != nil {
		s.resumer.open(resume.Opening{Stream: s.id, Frame: opening, Size: s.openingBytes})
	} else {
		s.send(frame, nil)
	}
	return s, nil
}

// AwaitStart waits for the outcome of the node's first attempt to connect.
func (u *Uplink) AwaitStart(ctx context.Context) error {
	if _, changed := u.State(); u.OnlineOrStarting() && !u.Online() {
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// checkCluster refuses a frame that needs an apiserver which is down. Where a caller waits, it first gives that a moment to be back.
func (u *Uplink) checkCluster(ctx context.Context, opening protocol.Frame) error {
	link, changed := u.State()
	if !link.Online() || link.Cluster != ClusterDown {
		return nil
	}
	switch opening.(type) {
	case *protocol.Discover, *protocol.Trust:
		return nil
	case *protocol.Subscribe, *protocol.Hold:
		return ErrClusterDown
	}
	select {
	case <-changed:
		return u.checkCluster(ctx, opening)
	case <-time.After(clusterGrace):
		return ErrClusterDown
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// add makes a stream, and returns the opening frame for the caller to send.
func (u *Uplink) add(account usage.Account, opening protocol.Frame) (*Stream, protocol.Encoded, error) {
	frame := protocol.Encode(opening)
	size := frame.Size()
	if size > protocol.MaxUpstream {
		return nil, nil, fmt.Errorf("the request is %w of %d bytes", protocol.ErrTooLarge, protocol.MaxUpstream)
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if !u.state.Online() {
		return nil, nil, ErrOffline
	}
	if len(u.streams) >= maxStreams || u.openingBytes+size > maxOpeningBytes {
		return nil, nil, protocol.TooMany.Because("this node has too many requests on their way to the cloud")
	}
	u.lastStream++
	u.openingBytes += size
	s := &Stream{uplink: u, session: u.state.Session, id: u.lastStream, account: account, openingBytes: size, ready: make(chan struct{}, 1), arrived: u.state.Arrived}
	if size <= resumeBytes && u.resumes(opening) {
		s.resumer = u.resumer
	}
	if subscribe, is := opening.(*protocol.Subscribe); is {
		s.view, s.digest = true, subscribe.Digest
		u.subscribing++
	}
	u.streams[s.id] = s
	return s, frame, nil
}

// resumes says whether an opening is to wait for others. A view does only in a crowd, as it may have a reader. It needs mu held.
func (u *Uplink) resumes(opening protocol.Frame) bool {
	if u.resumer == nil {
		return false
	}
	switch opening := opening.(type) {
	case *protocol.Hold:
		return true
	case *protocol.Subscribe:
		return opening.Version != 0 && u.subscribing > 0
	}
	return false
}

// beginResumer needs mu held.
func (u *Uplink) beginResumer(session uint64) {
	u.lastStream++
	stream := u.lastStream
	u.resumer = &resumer{send: func(frame protocol.Encoded, within time.Duration) {
		u.send(Outbound{Session: session, Stream: stream, Frame: frame, Within: within})
	}}
}

// AccountOf returns what a stream's bytes are for.
func (u *Uplink) AccountOf(session, stream uint64) usage.Account {
	u.mu.Lock()
	defer u.mu.Unlock()
	if s := u.streams[stream]; s != nil && s.session == session {
		return s.account
	}
	return usage.Link
}
