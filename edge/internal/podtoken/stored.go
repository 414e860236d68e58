package podtoken

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"

	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/satoken"
)

// maxStored is several for each pod of a full node. Beyond it, pods get the node's own tokens.
const maxStored = 2048

// stored has the apiserver's last tokens, by their pod's UID and what was asked. They are sealed with a key
// of their own, so that removing it ends them all, whatever copies of a row the database has left.
type stored struct {
	store *store.Store
	key   seal.Key

	// mu is held while the store is written, so that it has the changes in order.
	mu     sync.Mutex
	tokens map[string][]byte
}

// loadStored leaves out what it cannot open. Those pods get the node's own tokens.
func loadStored(s *store.Store, key seal.Key) *stored {
	tokens := map[string][]byte{}
	for name, sealed := range s.Entries(store.PodTokens) {
		token, _ := key.Open(slices.Clone(sealed), []byte(name))
		tokens[name] = token
	}
	return &stored{store: s, key: key, tokens: tokens}
}

func keyOf(pod string, spec authenticationv1.TokenRequestSpec) string {
	return fmt.Sprintf("%s %q %v", pod, spec.Audiences, lifetimeOf(spec))
}

func (s *stored) get(pod string, spec authenticationv1.TokenRequestSpec) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return string(s.tokens[keyOf(pod, spec)])
}

// put spares the disk where the stored token is nearly as good: most last a year, and the kubelet gets a new one each hour.
func (s *stored) put(pod string, spec authenticationv1.TokenRequestSpec, token string, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	key, next := keyOf(pod, spec), satoken.Read(token)
	old := satoken.Read(string(s.tokens[key]))
	if next == nil || old == nil && len(s.tokens) >= maxStored {
		return
	}
	left := func(c *satoken.Claims) int64 { return c.Expires - now.Unix() }
	// A token's header names the key that has signed it.
	header, _, _ := strings.Cut(token, ".")
	if old != nil && strings.HasPrefix(string(s.tokens[key]), header+".") && left(old) > left(next)*9/10 {
		return
	}
	s.tokens[key] = []byte(token)
	s.store.Save(store.PodTokens, map[string][]byte{key: s.key.Seal([]byte(token), []byte(key))})
}

func (s *stored) keepOnly(present func(pod string) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	gone := map[string][]byte{}
	for key := range s.tokens {
		if pod, _, _ := strings.Cut(key, " "); !present(pod) {
			gone[key] = nil
			delete(s.tokens, key)
		}
	}
	if len(gone) > 0 {
		s.store.Save(store.PodTokens, gone)
	}
}
