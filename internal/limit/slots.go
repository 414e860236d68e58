package limit

import (
	"fmt"
	"sync"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// Slots bounds how many of something there are at once, in all and for each client.
type Slots struct {
	// Fixed.
	what              string
	inAll, each       int
	allFlag, eachFlag string

	mu       sync.Mutex
	total    int
	byClient map[string]int
}

// NewSlots returns a bound on `what`. Each flag, which may be empty, is named when its bound is hit.
func NewSlots(what string, inAll int, allFlag string, each int, eachFlag string) *Slots {
	return &Slots{what: what, inAll: inAll, allFlag: allFlag, each: each, eachFlag: eachFlag, byClient: map[string]int{}}
}

// Take takes a slot until release is called, or returns a TooMany refusal.
func (s *Slots) Take(client string) (release func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byClient[client] >= s.each {
		return nil, s.refusal("caller", s.each, s.eachFlag)
	}
	if s.total >= s.inAll {
		return nil, s.refusal("node", s.inAll, s.allFlag)
	}
	s.total++
	s.byClient[client]++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.total--
		if s.byClient[client]--; s.byClient[client] == 0 {
			delete(s.byClient, client)
		}
	}, nil
}

func (s *Slots) refusal(who string, count int, flag string) error {
	message := fmt.Sprintf("this %s has %d %s", who, count, s.what)
	if flag != "" {
		message += " (" + flag + ")"
	}
	return protocol.TooMany.Because(message)
}

// Taken counts the slots in use.
func (s *Slots) Taken() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.total
}
