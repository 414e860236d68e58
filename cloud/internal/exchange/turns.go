package exchange

import (
	"sync"
	"time"
)

const (
	// While crowd resumed streams wait for their first answer, each node gets only one more at a time. A fleet that
	// reconnects to a new replica would otherwise have a goroutine for each of its views wait for the same first lists.
	crowd = 2048
	// longestTurn bounds how long a stream holds up its node's others.
	longestTurn = 15 * time.Second
)

// turn is a resumed stream, and what serves it in a new goroutine.
type turn struct {
	stream *Stream
	begin  func()
}

// line has one connection's turns.
type line struct {
	waiting    []turn
	unanswered int
}

// turns decides when resumed streams are served. A turn lasts until its stream's first answer.
type turns struct {
	mu         sync.Mutex
	bySession  map[uint64]*line
	unanswered int
}

func (all *turns) add(t turn) {
	all.mu.Lock()
	defer all.mu.Unlock()
	session := t.stream.Session
	if all.bySession[session] == nil {
		all.bySession[session] = &line{}
	}
	l := all.bySession[session]
	l.waiting = append(l.waiting, t)
	all.advance(session, l)
}

// advance needs mu held.
func (all *turns) advance(session uint64, l *line) {
	for len(l.waiting) > 0 && (l.unanswered == 0 || all.unanswered < crowd) {
		t := l.waiting[0]
		l.waiting[0], l.waiting = turn{}, l.waiting[1:]
		if t.stream.ctx.Err() == nil {
			all.begin(t, l)
		}
	}
	if l.unanswered == 0 {
		delete(all.bySession, session)
	}
}

func (all *turns) begin(t turn, l *line) {
	l.unanswered++
	all.unanswered++
	overdue := time.AfterFunc(longestTurn, t.stream.endTurn)
	end := func() {
		overdue.Stop()
		all.mu.Lock()
		defer all.mu.Unlock()
		l.unanswered--
		all.unanswered--
		all.advance(t.stream.Session, l)
	}
	t.stream.turn.Store(&end)
	t.begin()
}

// stop lets no further turn begin.
func (all *turns) stop() {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, l := range all.bySession {
		l.waiting = nil
	}
}
