package hub

import (
	"context"
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/post"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// A second connection with a node's certificate is from the same machine after a crash, or from a
// copy of it. The cloud asks on the first connection: if that answers, it stays and the second is a rival.
const (
	// A newcomer waits promptAnswer for that, or slowAnswer if it was a rival before, and is then let in.
	promptAnswer = 300 * time.Millisecond
	slowAnswer   = 8 * time.Second
	// The first counts as dead after lateAnswer, in which a live node sends a heartbeat if nothing else.
	lateAnswer = protocol.HeartbeatInterval + slowAnswer
	// inFlightFor is how long a dead machine's last packets may still arrive.
	inFlightFor = 2 * time.Second
	// RivalFor is how long a rival is remembered. It tries again several times a minute.
	RivalFor  = 3 * time.Minute
	maxRivals = 1 << 14
)

var errNameInUse = errors.New("another machine uses this node's name: give each its own --node-name and --data-dir")

// Machine is the process behind a connection.
type Machine struct {
	// Instance is empty for a node of a release that does not tell it.
	Instance string `json:"instance,omitempty"`
	Address  string `json:"address,omitempty"`
}

// Is says whether both are known to be one process.
func (m Machine) Is(other Machine) bool { return m.Instance != "" && m.Instance == other.Instance }

// Rival is a machine that was turned away because another has its name.
type Rival struct {
	Machine
	At time.Time `json:"at"`
}

// Current says whether there is a rival that still counts.
func (r Rival) Current() bool { return time.Since(r.At) < RivalFor }

// Rival returns the last one of a node's that this replica has met, or the zero value.
func (h *Hub) Rival(node string) Rival {
	found, _ := h.rivals.Get(node)
	rival, _ := found.(Rival)
	return rival
}

func (h *Hub) noteRival(node string, m Machine) {
	level := klog.Level(0)
	if h.Rival(node).Current() {
		level = 1
	}
	klog.V(level).InfoS("Refused a node: another machine uses its name", "node", node, "address", m.Address)
	h.rivals.Add(node, Rival{m, time.Now()})
	h.Refused(exchange.RefusedName)
	h.changed(node)
}

// noteDisplaced is for a machine whose key has lost the name. That is settled, so its instance must match no link's.
func (h *Hub) noteDisplaced(node, pin string, m Machine) {
	m.Instance = pin
	h.noteRival(node, m)
	if s := h.sessionOf(node); s != nil && protocol.Pin(s.cert.Load()) != pin {
		s.ask(m)
	}
}

// contest says whether a newcomer may have a node's name, for now.
func (h *Hub) contest(node, pin string, newcomer Machine) bool {
	old := h.sessionOf(node)
	if old == nil {
		return !h.linkedElsewhere(node, newcomer)
	}
	if old.yieldsTo(pin, newcomer) {
		return true
	}
	patience := promptAnswer
	if rival := h.Rival(node); rival.Current() && rival.Instance == newcomer.Instance {
		patience = slowAnswer
	}
	select {
	case alive := <-old.ask(newcomer):
		return !alive
	case <-time.After(patience):
		return true
	}
}

// yieldsTo says whether a connection is plainly this one's successor.
func (s *session) yieldsTo(pin string, newcomer Machine) bool {
	return s.machine.Is(newcomer) || protocol.Pin(s.cert.Load()) != pin
}

// ask tells the session's node of a newcomer, and says whether it is alive.
func (s *session) ask(newcomer Machine) <-chan bool {
	alive := make(chan bool, 1)
	go func() {
		_, err, _ := s.asking.Do("", func() (any, error) { return nil, s.awaitSignOfLife(newcomer) })
		alive <- err == nil
	}()
	return alive
}

func (s *session) awaitSignOfLife(newcomer Machine) error {
	asked := time.Now()
	ctx, cancel := context.WithTimeout(context.Background(), lateAnswer)
	defer cancel()
	receipt := make(chan error, 1)
	go func() { receipt <- s.line.Send(ctx, protocol.RivalModule, []byte(newcomer.Address)) }()
	for {
		select {
		case err := <-receipt:
			if errors.Is(err, post.ErrNotTaken) {
				return nil
			}
			return err
		case <-time.After(time.Second):
		}
		// On a slow and busy link the question waits behind other bytes, which a live node acknowledges.
		if s.conn.Heard().After(asked.Add(inFlightFor)) {
			return nil
		}
		// A Recheck finds only the newcomer meanwhile.
		s.review.Reset(0)
	}
}

// settle ends an old session, or gives it back its node's name if it is alive.
func (h *Hub) settle(old *session, newcomer Machine) {
	if !<-old.ask(newcomer) {
		old.stop(errReplaced)
		return
	}
	if h.reinstate(old) {
		old.review.Reset(0)
		h.noteRival(old.node, newcomer)
	}
}

func (h *Hub) reinstate(old *session) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.sessions[old.id] == nil {
		return false
	}
	if current := h.byNode[old.node]; current != nil && current != old {
		current.stop(errNameInUse)
	}
	h.byNode[old.node] = old
	return true
}

// Challenge finds out, in the background, whether a machine at another replica is a node's successor or its Rival.
func (h *Hub) Challenge(node string, newcomer Machine) {
	if s := h.sessionOf(node); s != nil {
		go h.settle(s, newcomer)
	}
}

// Evict drops a node's link, which another replica has found to be a Rival's.
func (h *Hub) Evict(node string) {
	if s := h.sessionOf(node); s != nil {
		s.stop(errNameInUse)
	}
}

// OnContest sets who knows that a machine is the Rival of a node at another replica. Call it before Run.
func (h *Hub) OnContest(linkedElsewhere func(node string, newcomer Machine) bool) {
	h.linkedElsewhere = linkedElsewhere
}
