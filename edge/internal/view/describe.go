package view

import (
	"slices"
	"strings"
	"time"
)

// Description is a view as `metarelay-edge status` shows it. Its JSON is a public format.
type Description struct {
	// Scope is the API path, with selectors.
	Scope string `json:"scope"`
	// State is live, stale or dormant.
	State   string `json:"state"`
	Objects int    `json:"objects"`
	Bytes   int64  `json:"bytes"`
	// CurrentAt is when the view was last known to be current.
	CurrentAt time.Time `json:"currentAt,omitzero"`
	Readers   int       `json:"readers"`
	// Problem is why it cannot catch up, if the link is not the reason.
	Problem string `json:"problem,omitempty"`
}

// Describe returns every view, by scope.
func (m *Manager) Describe() []Description {
	all := []Description{}
	m.mu.Lock()
	for v := range m.all() {
		d := Description{Scope: v.selector.String(), State: v.state(), Objects: v.stored.Objects, Bytes: v.stored.Bytes, Readers: v.readers}
		if d.CurrentAt, _ = v.currency(); v.problem != nil {
			d.Problem = v.problem.Error()
		}
		all = append(all, d)
	}
	m.mu.Unlock()
	slices.SortFunc(all, func(a, b Description) int { return strings.Compare(a.Scope, b.Scope) })
	return all
}

// Count returns how many views the node can answer from.
func (m *Manager) Count() (count int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for v := range m.all() {
		if v.ready() {
			count++
		}
	}
	return count
}
