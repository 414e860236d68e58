package catalog

import "slices"

// candidate is what the choice needs to know of a stored view that contains a read.
type candidate struct {
	view *view
	rank rank
	// own says that it has exactly the read's scope and form.
	own, live bool
	// behind says that it lacks something that the read must show.
	behind bool
	// resumes says that its log has all that followed the read's version.
	resumes bool
}

// candidates choose so that a repeated read never goes back: only the views that are furthest
// may give a state, and positions only rise. The evictor keeps that true when a view goes.
type candidates []candidate

func (c *Catalog) candidatesFor(q *Query) (all candidates) {
	for _, v := range c.index.near(q.Scope) {
		if !v.stored() || !v.serves(q.Scope, q.Metadata) {
			continue
		}
		u := v.peek()
		found := candidate{view: v, rank: v.rank(), own: v.is(q.Scope, q.Metadata), live: u.live(), behind: v.behind(q)}
		if q.From != 0 && (found.live || q.From <= found.rank.version) {
			s := v.replica.Loaded()
			found.resumes = s != nil && s.Resumes(q.From) || s == nil && v.record().Covers(q.From)
		}
		all = append(all, found)
	}
	return all
}

// behind is false for a watch that only resumes, as that shows no state.
func (v *view) behind(q *Query) bool {
	if q.Watch && q.From != 0 {
		return false
	}
	return len(v.missed(q.Scope)) > 0 || v.heard() < q.AtLeast
}

func (v *view) heard() uint64 {
	if m := v.peek().mirror; m != nil {
		return max(m.Status().Heard, v.replica.Version())
	}
	return v.replica.Version()
}

// pick prefers a live view, then the read's own, then the one that is furthest.
func (all candidates) pick(fits func(candidate) bool) *candidate {
	var best *candidate
	for i, c := range all {
		switch {
		case !fits(c):
		case best == nil || c.live && !best.live:
			best = &all[i]
		case c.live != best.live || best.own:
		case c.own || c.rank.compare(best.rank) > 0:
			best = &all[i]
		}
	}
	return best
}

func (all candidates) furthest() (furthest rank) {
	for _, c := range all {
		if c.rank.compare(furthest) > 0 {
			furthest = c.rank
		}
	}
	return furthest
}

// forState returns the view that may give the present state, if any does.
func (all candidates) forState() *candidate {
	furthest := all.furthest()
	return all.pick(func(c candidate) bool { return !c.behind && c.rank == furthest })
}

// forPast returns the view whose log reaches back to a read's version. A watch gets a view that is
// not live only if that has events for it that its own has not. It moves on when it has had them.
func (all candidates) forPast(q *Query) *candidate {
	epoch := all.furthest().epoch
	ownResumes := all.ownResumes()
	return all.pick(func(c candidate) bool {
		return c.resumes && c.rank.epoch == epoch && (c.live || !q.Watch || !ownResumes && c.rank.version > q.From)
	})
}

// forBridge returns a view that a watch was on, if its own view has jumped over the version where it left that.
func (all candidates) forBridge(q *Query) *candidate {
	own := all.ownView()
	if !q.Watch || q.From == 0 || own == nil || own.resumes || own.rank.version <= q.From {
		return nil
	}
	return all.pick(func(c candidate) bool { return c.resumes && c.rank.epoch == own.rank.epoch })
}

func (all candidates) ownResumes() bool {
	return slices.ContainsFunc(all, func(c candidate) bool { return c.own && c.resumes })
}

func (all candidates) anyLive() *candidate { return all.pick(func(c candidate) bool { return c.live }) }

func (all candidates) ownView() *candidate { return all.pick(func(c candidate) bool { return c.own }) }
