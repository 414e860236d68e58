package nodestatus

import (
	"time"

	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/hub"
)

// Two machines with one identity may reach different replicas, which see each other only in the node's
// record. The second's replica overwrites it. The first's then asks its machine, and if that
// answers, takes the record back and names the second as Rival, whose replica then drops it.

const (
	// A rival's time is written again after refreshRival, well before it lapses.
	refreshRival = hub.RivalFor / 3
	// An answer to a challenge is good for so long. After that the machine is asked again.
	challengeFor = 5 * time.Second
)

func (r *Recorder) elsewhere(s Status) bool { return s.Replica != "" && s.Replica != r.Replica }

// lostTo says whether a record has a machine as the rival of one at another replica.
func (r *Recorder) lostTo(stored Status, m hub.Machine) bool {
	return r.elsewhere(stored) && stored.Rival.Current() && stored.Rival.Instance == m.Instance
}

func (r *Recorder) linkedElsewhere(node string, newcomer hub.Machine) bool {
	return r.lostTo(statusOf(r.cache.Get(authority.ObjectName(node))), newcomer)
}

// yields says whether a link of this replica's leaves the record to another replica's.
func (r *Recorder) yields(node string, link hub.Link, stored Status) bool {
	if r.lostTo(stored, link.Machine) {
		r.Hub.Evict(node)
		return true
	}
	if !r.elsewhere(stored) || stored.Since.Before(link.Since) {
		return false
	}
	// The node has moved, and this replica has yet to notice. If it is only
	// the clocks that differ, the other's record turns offline soon.
	if link.Machine.Is(stored.Machine) {
		return true
	}
	if rival := r.Hub.Rival(node); rival.Instance == stored.Instance && time.Since(rival.At) < challengeFor {
		return false
	}
	r.Hub.Challenge(node, stored.Machine)
	return true
}

// rivalOf returns the rival that a record should name.
func (r *Recorder) rivalOf(node string, stored Status) hub.Rival {
	met := r.Hub.Rival(node)
	newer := met.At.Sub(stored.Rival.At)
	if met.Current() && (newer > refreshRival || newer > 0 && met.Instance != stored.Rival.Instance) {
		return met
	}
	if stored.Rival.Current() {
		return stored.Rival
	}
	return hub.Rival{}
}
