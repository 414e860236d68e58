package authz

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/issuer"
)

// maxIssuerReads bounds the answers that are remembered. The one unused for longest goes.
const maxIssuerReads = 1024

// issuerRead is the apiserver's last answer to one identity at one path.
type issuerRead struct {
	// Given is the hash of the document, and empty for a refusal.
	Given string `json:"given,omitempty"`
}

func hashOf(document []byte) string {
	sum := sha256.Sum256(document)
	return hex.EncodeToString(sum[:])
}

// IssuerRights says who may read the token issuer's documents in an outage. The cloud keeps asking the apiserver
// about whole classes of callers. A caller whom the apiserver has answered otherwise than its class is remembered.
// Nobody follows such a caller's right, so it gets only the very document that it has had.
type IssuerRights struct {
	// Fixed.
	store    *store.Store
	document func(path string) []byte

	// mu is held while an answer is stored, so that the disk has them in order.
	mu    sync.Mutex
	reads *simplelru.LRU[string, issuerRead]
}

// NewIssuerRights loads what the node knew. document returns one from the node's copy, or nil.
func NewIssuerRights(s *store.Store, document func(path string) []byte) *IssuerRights {
	r := &IssuerRights{store: s, document: document}
	forget := func(key string, _ issuerRead) { s.Save(store.IssuerReads, map[string][]byte{key: nil}) }
	r.reads, _ = simplelru.NewLRU(maxIssuerReads, forget) // the size is valid
	for key, text := range s.Entries(store.IssuerReads) {
		var read issuerRead
		_ = json.Unmarshal(text, &read) // what cannot be read counts as a refusal
		r.reads.Add(key, read)
	}
	return r
}

// describe returns a caller's class, and the identities whose answers count for it. An anonymous caller has no principal.
func describe(p *authn.Principal) (issuer.Class, []string) {
	switch {
	case p == nil:
		return issuer.Anonymous, []string{"anonymous"}
	case p.ServiceAccount:
		return issuer.ServiceAccounts, p.Identities
	}
	return issuer.OtherUsers, p.Identities
}

func (r *IssuerRights) allowsClass(class issuer.Class, path string) bool {
	return slices.Contains(issuer.ParseReaders(r.document(issuer.ReadersPath)), issuer.Access{Path: path, Class: class})
}

// Learn takes the apiserver's answer to a known or an anonymous caller: a document, or nil for a refusal.
func (r *IssuerRights) Learn(p *authn.Principal, path string, document []byte) {
	class, identities := describe(p)
	key := identities[0] + " " + path
	var read issuerRead
	if document != nil {
		read.Given = hashOf(document)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.allowsClass(class, path) == (document != nil) {
		r.reads.Remove(key)
		return
	}
	if old, found := r.reads.Get(key); found && old == read {
		return
	}
	r.reads.Add(key, read)
	text, _ := json.Marshal(read) //nolint:errchkjson // plain fields only
	r.store.Save(store.IssuerReads, map[string][]byte{key: text})
}

// Allows applies the offline rule. A refusal outweighs all else.
func (r *IssuerRights) Allows(p *authn.Principal, path string) bool {
	class, identities := describe(p)
	allowed, held := r.allowsClass(class, path), hashOf(r.document(strings.TrimSuffix(path, "/")))
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, identity := range identities {
		read, found := r.reads.Get(identity + " " + path)
		if found && read.Given == "" {
			return false
		}
		allowed = allowed || read.Given == held
	}
	return allowed
}
