// Package link carries streams of frames over one WebSocket, for both hubs. It
// interleaves the streams, bounds what is queued and in flight, and notices silence.
package link

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/coder/websocket"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxPacket bounds a WebSocket message. It is small so that even a 16 kbit/s
	// link shows a sign of life every few seconds.
	maxPacket       = 8 << 10
	maxFragmentHead = binary.MaxVarintLen64 + 3
	ackEvery        = 8 << 10

	// PacketOverhead is about what WebSocket, TLS, TCP and IP add to a packet, with a part of its acknowledgement.
	PacketOverhead = 104

	// MaxBacklog bounds what waits to be sent on one link, besides each stream's
	// current and newest frame.
	MaxBacklog = 16 << 20
	// maxNotices is the notice stream's own bound, since the link cannot go on without it. It fits eight modules' full windows.
	maxNotices = 8 * protocol.MessageWindow * protocol.MaxMessage

	// A probe pings a peer that has been quiet for probeAfter, and calls the link
	// stalled if nothing comes within stallAfter.
	probeAfter = time.Second
	stallAfter = 5 * time.Second
)

// The link's own messages, on stream 0.
const (
	controlStream    = 0
	controlHeartbeat = 0
	controlPing      = 1
	controlAck       = 2
	controlAskDelays = 3
	controlDelays    = 4
	controlRepeat    = 5
)

// ErrSilent is why a link ends whose peer has sent nothing for too long.
var ErrSilent = fmt.Errorf("nothing heard for %s", protocol.SilenceLimit)

// Options are one side's settings.
type Options struct {
	// ReceiveLimit and SendLimit are the frame limits of the two directions.
	ReceiveLimit, SendLimit int
	// Receive gets each frame, which it must not change. While it
	// blocks, the peer is held back. Its error ends the link.
	Receive func(stream uint64, frame protocol.Encoded) error
	// Stalled, if set, hears when a Probe goes unanswered, and when the silence ends.
	Stalled func(bool)
	// Count, if set, hears of the bytes of each packet.
	Count func(received, sent int)
	// TellsDelays is for the side that sends the views, and AsksDelays for the side that calls Arrived.
	TellsDelays, AsksDelays bool
	// SendsRepeats lets a frame that is Shared cross once. The peer must have TakesRepeats.
	SendsRepeats, TakesRepeats bool
	// Carried, if set, hears what each stream's part of a packet has cost, with about its share of the headers.
	Carried func(stream uint64, bytes int)
}

// Conn is one end of a link.
type Conn struct {
	// Fixed.
	ws      *websocket.Conn
	options Options
	wake    chan struct{}

	// repeated is owned by the reader.
	repeated repeated

	// stallMu orders the calls of options.Stalled. It is taken before mu.
	stallMu sync.Mutex

	mu             sync.Mutex
	queue          sendQueue
	window         window
	received, told uint64 // bytes received, and acknowledged
	heard          time.Time
	busy           bool // the reader is in options.Receive, so silence means nothing
	ping, pong     bool // owed to the peer
	probe          *time.Timer
	stalled        bool
	arrival        arrival
	ask, tell      bool // owed to the peer: a question about delays, and an answer
	// flushAt is when due will wake the writer, or zero.
	flushAt time.Time
	due     *time.Timer
}

// New wraps a WebSocket. Nothing moves until Run.
func New(ws *websocket.Conn, options Options) *Conn {
	ws.SetReadLimit(maxPacket)
	c := &Conn{
		ws: ws, options: options, wake: make(chan struct{}, 1), heard: time.Now(),
		queue:  sendQueue{lanes: map[uint64]*lane{}, maxBegun: options.SendLimit},
		window: window{size: minWindow},
		// A first answer, unasked, tells the peer that it may ask.
		tell: options.TellsDelays, arrival: arrival{all: time.Now()},
	}
	if options.SendsRepeats {
		c.queue.repeats = &repeater{}
	}
	return c
}

// Run reads and writes until ctx ends or the link fails, closes it, and says why.
func (c *Conn) Run(ctx context.Context) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	closed := make(chan struct{})
	context.AfterFunc(ctx, func() {
		_ = c.ws.CloseNow() // the cause is known already
		close(closed)
	})
	var writer sync.WaitGroup
	writer.Go(func() { stop(c.write(ctx)) })
	stop(c.read(stop))
	writer.Wait()
	<-closed
	c.noteLife(true)
	return context.Cause(ctx)
}

// Send is Queue and Flush, for a frame that is not to wait.
func (c *Conn) Send(stream uint64, frame protocol.Encoded, sent chan<- struct{}) (shed uint64) {
	defer c.Flush(0)
	return c.Queue(stream, Parcel{Frame: frame, Sent: sent})
}

// Queue adds a frame to the next packet, and never blocks.
//
// If the backlog is now over its bound, the stream with the most of it loses
// what it had queued. Queue returns that stream, and otherwise 0.
func (c *Conn) Queue(stream uint64, parcel Parcel) (shed uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queue.push(stream, queued{parcel, time.Now()})
	if l := c.queue.longest(MaxBacklog); l != nil {
		shed = l.stream
		c.queue.drop(shed)
	}
	return shed
}

// Flush has what is queued sent within a time. Until then, it waits for other frames to share a packet with.
func (c *Conn) Flush(within time.Duration) {
	if within <= 0 {
		c.signal()
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	at := time.Now().Add(within)
	if c.queue.size == 0 || !c.flushAt.IsZero() && c.flushAt.Before(at) {
		return
	}
	c.flushAt = at
	if c.due == nil {
		c.due = time.AfterFunc(within, c.signal)
	} else {
		c.due.Reset(within)
	}
}

// Drop discards the frames of a stream that have not begun to travel.
func (c *Conn) Drop(stream uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queue.drop(stream)
}

// Backlog is the bytes that wait to be sent.
func (c *Conn) Backlog() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.queue.size
}

// Heard returns when the peer last showed a sign of life.
func (c *Conn) Heard() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.heard
}

// Arrived returns a time before which the peer queued nothing for a stream that is still on its way.
func (c *Conn) Arrived(stream uint64) time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.arrival.of(stream)
}

// Probe finds out, sooner than the heartbeats would, whether a quiet peer is there.
func (c *Conn) Probe() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.probe != nil || c.busy || time.Since(c.heard) < probeAfter {
		return
	}
	heard := c.heard
	c.probe = time.AfterFunc(stallAfter, func() {
		c.stallMu.Lock()
		defer c.stallMu.Unlock()
		c.mu.Lock()
		stalled := c.heard.Equal(heard) && !c.busy
		c.stalled = c.stalled || stalled
		c.mu.Unlock()
		if stalled {
			c.options.Stalled(true)
		}
	})
	c.ping = true
	c.signal()
}

func (c *Conn) signal() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// noteLife ends any probe. With final set, nothing is called afterwards.
func (c *Conn) noteLife(final bool) {
	c.stallMu.Lock()
	defer c.stallMu.Unlock()
	c.mu.Lock()
	if c.probe != nil {
		c.probe.Stop()
	}
	resumed := c.stalled && !final
	c.probe, c.stalled, c.busy = nil, false, true
	c.mu.Unlock()
	if resumed {
		c.options.Stalled(false)
	}
}

func (c *Conn) read(stop context.CancelCauseFunc) error {
	silence := time.AfterFunc(protocol.SilenceLimit, func() { stop(ErrSilent) })
	defer silence.Stop()
	frames := assembler{limit: c.options.ReceiveLimit, partial: map[uint64][]byte{}}
	for {
		// The socket is closed to stop a read; a context would cost a goroutine's wake-up per packet.
		_, message, err := c.ws.Reader(context.Background())
		if err != nil {
			return err
		}
		packet, err := io.ReadAll(message)
		if err != nil {
			return err
		}
		silence.Stop()
		c.noteLife(false)
		if c.options.Count != nil {
			c.options.Count(len(packet), 0)
		}
		c.attribute(packet)
		c.noteArrival(len(packet))
		if err := frames.feed(packet, c.deliver); err != nil {
			return err
		}
		c.mu.Lock()
		c.received += uint64(len(packet))
		c.heard, c.busy = time.Now(), false
		if c.ask || c.received-c.told >= ackEvery {
			c.signal()
		}
		c.mu.Unlock()
		silence.Reset(protocol.SilenceLimit)
	}
}

// attribute divides a packet among its streams.
func (c *Conn) attribute(packet []byte) {
	if c.options.Carried == nil {
		return
	}
	cost := len(packet) + PacketOverhead
	for rest := packet; len(rest) > 0; {
		f, ok := firstFragment(rest)
		if !ok {
			return
		}
		c.options.Carried(f.stream, f.size*cost/len(packet))
		rest = rest[f.size:]
	}
}

// noteArrival comes before a packet's frames are delivered, as they are dated by it.
func (c *Conn) noteArrival(size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.options.AsksDelays && c.arrival.onPacket(size, time.Now()) {
		c.ask = true
	}
}

func (c *Conn) deliver(stream uint64, frame protocol.Encoded) error {
	switch {
	case stream != controlStream:
		if c.options.TakesRepeats {
			c.repeated.recent.add(recentFrame{stream: stream, size: len(frame), frame: frame})
		}
		return c.options.Receive(stream, frame)
	case frame[0] == controlRepeat && c.options.TakesRepeats:
		return c.repeated.deliver(frame[1:], c.options.Receive)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch frame[0] {
	case controlPing:
		c.pong = true
		c.signal()
	case controlAck:
		total, n := binary.Uvarint(frame[1:])
		if n <= 0 || !c.window.onAck(total, time.Now()) {
			return errors.New("the peer acknowledged bytes that were not sent")
		}
		c.signal()
	case controlAskDelays:
		c.tell = c.options.TellsDelays
		c.signal()
	case controlDelays:
		return c.arrival.onDelays(frame[1:])
	}
	return nil
}

var packets = sync.Pool{New: func() any { return new([maxPacket]byte) }}

func (c *Conn) write(ctx context.Context) error {
	heartbeat := time.NewTimer(protocol.HeartbeatInterval)
	defer heartbeat.Stop()
	for {
		due := false
		select {
		case <-ctx.Done():
			return nil
		case <-c.wake:
		case <-heartbeat.C:
			due = true
		}
		wrote, err := c.flush(due)
		if err != nil {
			return err
		}
		if wrote {
			heartbeat.Reset(protocol.HeartbeatInterval)
		}
	}
}

// flush writes what is ready, so frames that pile up share packets without a timer.
func (c *Conn) flush(heartbeat bool) (wrote bool, err error) {
	buffer, _ := packets.Get().(*[maxPacket]byte)
	defer packets.Put(buffer)
	for {
		packet := c.nextPacket(buffer[:0], heartbeat && !wrote)
		if len(packet) == 0 {
			return wrote, nil
		}
		c.attribute(packet)
		if err := c.ws.Write(context.Background(), websocket.MessageBinary, packet); err != nil {
			return wrote, err
		}
		if wrote = true; c.options.Count != nil {
			c.options.Count(0, len(packet))
		}
	}
}

// nextPacket lets the link's own messages pass a closed window.
func (c *Conn) nextPacket(packet []byte, heartbeat bool) []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ping {
		packet = appendFragment(packet, controlStream, []byte{controlPing}, false)
	}
	if c.received-c.told >= ackEvery {
		c.told = c.received
		packet = appendFragment(packet, controlStream, binary.AppendUvarint([]byte{controlAck}, c.told), false)
	}
	if c.ask {
		packet = appendFragment(packet, controlStream, []byte{controlAskDelays}, false)
	}
	if c.tell {
		packet = appendFragment(packet, controlStream, c.queue.appendDelays([]byte{controlDelays}, time.Now()), false)
	}
	if c.window.open() {
		packet = c.queue.fill(packet)
	}
	// Whatever is left goes as soon as the window lets it.
	if !c.flushAt.IsZero() {
		c.flushAt = time.Time{}
		c.due.Stop()
	}
	if len(packet) == 0 && (heartbeat || c.pong) {
		packet = appendFragment(packet, controlStream, []byte{controlHeartbeat}, false)
	}
	c.ping, c.pong = false, false
	c.ask, c.tell = false, false
	if len(packet) > 0 {
		c.window.onSend(len(packet), time.Now())
	}
	return packet
}
