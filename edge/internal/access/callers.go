package access

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"time"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxCallers bounds the known tokens. The one unused for longest goes first.
	maxCallers = 8192
	// A token in use is reviewed again this often, in the background. The cloud
	// itself sees when a service account's ends, so that needs little.
	recheckEvery               = 20 * time.Second
	recheckServiceAccountEvery = time.Hour
	// renewAfter is well within the day by which a grant outlives its token.
	renewAfter = 8 * time.Hour
	// leeway is how long the apiserver takes a token after its expiry.
	leeway = time.Minute
)

// caller is a token that the apiserver has taken.
type caller struct {
	User     string `json:"user"`
	Identity string `json:"identity"`
	// Expires is in Unix seconds, and 0 if the token does not say.
	Expires int64 `json:"expires,omitempty"`
	// Account is set for a service account's token.
	Account *account `json:"account,omitempty"`
	// Ended keeps a token that has been revoked from passing offline by its signature.
	Ended bool `json:"ended,omitempty"`

	usedAt, checkedAt time.Time
}

func (c *caller) expired(grace time.Duration) bool {
	return c.Expires != 0 && time.Since(time.Unix(c.Expires, 0)) > grace
}

func (g *Guard) hash(credential Credential) string {
	if credential.AsNode {
		return "node"
	}
	mac := hmac.New(sha256.New, g.options.Key)
	mac.Write([]byte(credential.Token))
	return hex.EncodeToString(mac.Sum(nil))
}

// recheck finds out in the background whether a token has been revoked. The caller holds mu.
func (g *Guard) recheck(c *caller, q question) {
	every := recheckEvery
	// A token without an expiry is from a Secret, whose successor the cloud cannot tell from it.
	if c.Account != nil && c.Expires != 0 {
		every = recheckServiceAccountEvery
	}
	if c.usedAt = time.Now(); q.credential.AsNode || time.Since(c.checkedAt) < every || !g.uplink.Online() {
		return
	}
	c.checkedAt = time.Now()
	g.start(func() { _, _ = g.ask(g.ctx, question{credential: q.credential, hash: q.hash}) }) // what it learns is stored
}

// recognise says who a caller is without the apiserver, and whose rights are theirs.
func (g *Guard) recognise(q question, grace time.Duration) (user string, identities []string) {
	g.mu.Lock()
	c := g.callers[q.hash]
	g.mu.Unlock()
	if c == nil {
		if c = g.verify(q.credential.Token); c == nil {
			return "", nil
		}
	}
	link, _ := g.uplink.State()
	g.mu.Lock()
	defer g.mu.Unlock()
	// The grace is for a token that could not be renewed, not for one that was dead before the outage.
	dead := time.Unix(c.Expires, 0).Add(leeway)
	if c.Ended || c.expired(grace) || c.expired(0) && (dead.Before(link.Heard) || dead.Before(g.lastOnline)) {
		return "", nil
	}
	if c.Identity != "" {
		identities = append(identities, c.Identity)
	}
	if c.Account == nil {
		return c.User, identities
	}
	trusted := c.Identity != ""
	for _, other := range g.callers {
		if other.Account == nil {
			continue
		}
		trusted = trusted || other.Account.vouchesFor(c.Account)
		if other.Account.UID != c.Account.UID {
			continue
		}
		if other.Ended && other.Account.Binding == c.Account.Binding {
			return "", nil
		}
		if !other.Ended && !slices.Contains(identities, other.Identity) {
			identities = append(identities, other.Identity)
		}
	}
	if !trusted {
		return "", nil
	}
	return c.User, identities
}

// learnCaller records a verdict on a token. The caller holds mu.
func (g *Guard) learnCaller(q question, verdict *protocol.Verdict, changes *changes) *caller {
	old := g.callers[q.hash]
	if verdict.User == "" {
		if old == nil && g.verify(q.credential.Token) != nil {
			g.callers[q.hash] = &caller{Ended: true}
			changes.set(store.Callers, q.hash, encode(g.callers[q.hash]))
			g.pruneCallers(changes)
		}
		if old == nil || old.Ended {
			return nil
		}
		delete(g.callers, q.hash)
		changes.set(store.Callers, q.hash, nil)
		// An expired token says nothing about its successors.
		if !old.expired(0) {
			g.endCaller(q.hash, old, changes)
		}
		return nil
	}
	c := &caller{User: verdict.User, Identity: hex.EncodeToString(verdict.Identity), usedAt: time.Now(), checkedAt: time.Now()}
	c.Expires, c.Account = describeToken(q.credential.Token, verdict)
	g.callers[q.hash] = c
	if old == nil || old.Identity != c.Identity || old.Ended {
		changes.set(store.Callers, q.hash, encode(c))
	}
	if old != nil && old.Identity != c.Identity {
		g.dropOrphans(old.Identity, changes)
	}
	g.pruneCallers(changes)
	g.renewRights(c.Identity, q)
	return c
}

// renewRights uses a token at hand to replace its identity's older grants, which expire.
func (g *Guard) renewRights(identity string, q question) {
	var due []question
	for _, r := range g.rights[identity] {
		if !q.credential.AsNode && time.Since(time.Unix(r.Given, 0)) > renewAfter && time.Since(r.renewedAt) > renewAfter {
			r.renewedAt = time.Now()
			due = append(due, question{q.credential, q.hash, r.Verbs[len(r.Verbs)-1], r.selector})
		}
	}
	if len(due) == 0 {
		return
	}
	g.start(func() {
		for _, renewal := range due {
			_, _ = g.ask(g.ctx, renewal) // what it learns is stored
		}
	})
}

func (g *Guard) endCaller(hash string, c *caller, changes *changes) {
	if c.Account != nil {
		ended := *c
		ended.Ended = true
		g.callers[hash] = &ended
		changes.set(store.Callers, hash, encode(&ended))
	}
	g.dropOrphans(c.Identity, changes)
}

// dropOrphans drops the rights of an identity that has no token left.
func (g *Guard) dropOrphans(identity string, changes *changes) {
	for _, c := range g.callers {
		if c.Identity == identity && !c.Ended {
			return
		}
	}
	for _, r := range slices.Clone(g.rights[identity]) {
		g.revoke(r, changes)
	}
}

func (g *Guard) pruneCallers(changes *changes) {
	if len(g.callers) <= maxCallers {
		return
	}
	var oldest string
	for hash, c := range g.callers {
		if o := g.callers[oldest]; o == nil || c.usedAt.Before(o.usedAt) || c.usedAt.Equal(o.usedAt) && c.Expires < o.Expires {
			oldest = hash
		}
	}
	identity := g.callers[oldest].Identity
	delete(g.callers, oldest)
	changes.set(store.Callers, oldest, nil)
	g.dropOrphans(identity, changes)
}
