package uplink

import (
	"slices"
	"sync"
	"time"

	"github.com/metarelay/metarelay/internal/channel"
)

const (
	// So many channels wait for a next request, in all and for one key, and with so much history.
	maxParked, maxParkedEach, maxParkedBytes = 48, 4, 256 << 10
	// parkedFor is longer than a kubelet waits to renew a token.
	parkedFor = time.Hour
)

type credential struct {
	token           string
	asNode, kubelet bool
}

// channelKey says which requests may be packed together.
type channelKey struct {
	credential
	topic string
}

type openChannel struct {
	key    channelKey
	stream *Stream
	end    channel.Node
	// expiry is set while the channel is parked.
	expiry *time.Timer
}

func (c *openChannel) size() int { return c.end.Size() + len(c.key.token) }

// channels holds those that have no request under way.
type channels struct {
	mu sync.Mutex
	// parked has the one that was used last at its end.
	parked []*openChannel
}

// take returns a new channel, which has no stream yet, unless one is parked.
func (all *channels) take(key channelKey) *openChannel {
	all.mu.Lock()
	defer all.mu.Unlock()
	for i, c := range slices.Backward(all.parked) {
		if c.key == key && c.stream.quiet() {
			return all.remove(i)
		}
	}
	return &openChannel{key: key}
}

// remove needs mu held.
func (all *channels) remove(i int) *openChannel {
	c := all.parked[i]
	c.expiry.Stop()
	all.parked = slices.Delete(all.parked, i, i+1)
	return c
}

func (all *channels) park(c *openChannel) {
	all.mu.Lock()
	defer all.mu.Unlock()
	c.expiry = time.AfterFunc(parkedFor, func() { all.expire(c) })
	all.parked = append(all.parked, c)
	for i := all.surplus(c.key); i >= 0; i = all.surplus(c.key) {
		all.remove(i).stream.closeIdle()
	}
}

func (all *channels) expire(c *openChannel) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if i := slices.Index(all.parked, c); i >= 0 {
		all.remove(i).stream.closeIdle()
	}
}

// surplus returns the index of a channel that must go after one with a key has come, or -1.
// When room is short, the caller who takes the most of it loses the channel that they used longest ago.
func (all *channels) surplus(key channelKey) int {
	var bytes, ofKey int
	var greediest credential
	shares := map[credential]int{}
	for i, c := range all.parked {
		if !c.stream.quiet() {
			return i
		}
		if c.key == key {
			ofKey++
		}
		bytes += c.size()
		shares[c.key.credential] += c.size() + maxParkedBytes/maxParked
		if shares[c.key.credential] > shares[greediest] {
			greediest = c.key.credential
		}
	}
	switch {
	case ofKey > maxParkedEach:
		return slices.IndexFunc(all.parked, func(c *openChannel) bool { return c.key == key })
	case len(all.parked) > maxParked || bytes > maxParkedBytes:
		return slices.IndexFunc(all.parked, func(c *openChannel) bool { return c.key.credential == greediest })
	}
	return -1
}
