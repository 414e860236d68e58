package authn

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"

	"github.com/metarelay/metarelay/edge/internal/store"
)

// Each table is bounded. Beyond that, the user with the most entries loses the one unused for longest.
const maxAccepted, maxRefusals = 8192, 4096

// change is one edit of the table, made under its mutex.
type change struct {
	*callers
	entries map[string][]byte
	// bereft are the identities that have lost a credential.
	bereft map[string]struct{}
}

// edit stores the result, and tells of orphans, outside the mutex.
func (all *callers) edit(edit func(*change)) {
	all.saving.Lock()
	defer all.saving.Unlock()
	ch := &change{callers: all, entries: map[string][]byte{}, bereft: map[string]struct{}{}}
	all.mu.Lock()
	edit(ch)
	if len(ch.bereft) > 0 {
		for _, c := range all.accepted {
			delete(ch.bereft, c.Identity)
		}
	}
	all.mu.Unlock()
	for identity := range ch.bereft {
		all.orphaned(identity)
	}
	if len(ch.entries) > 0 {
		all.store.Save(store.Callers, ch.entries)
	}
}

func encode(c *caller) []byte {
	text, _ := json.Marshal(c) //nolint:errchkjson // plain fields only
	return text
}

// accept records the apiserver's "yes" to a credential, and returns its principal.
func (all *callers) accept(key string, c *caller) (principal *Principal) {
	all.edit(func(ch *change) {
		c.revoked, c.usedAt, c.reviewedAt = make(chan struct{}), time.Now(), time.Now()
		old := ch.accepted[key]
		switch {
		case old == nil:
			ch.makeRoom(ch.accepted, maxAccepted)
		case old.Identity == c.Identity:
			c.revoked, c.usedAt, c.Info = old.revoked, old.usedAt, old.Info
		default:
			ch.revoke(key)
		}
		for _, other := range ch.accepted {
			c.Personal = c.Personal || other.Personal && other.Identity == c.Identity
		}
		ch.noteAudiences(c.Account)
		for other, refusal := range ch.refusals {
			if other == key || ch.holdsFor(refusal, c.Account, c.Expires) {
				delete(ch.refusals, other)
				ch.entries[other] = nil
			}
		}
		ch.accepted[key] = c
		if old == nil || !bytes.Equal(encode(old), encode(c)) {
			ch.entries[key] = encode(c)
		}
		principal = c.principal()
	})
	return principal
}

// inform adds to an accepted credential what the apiserver has said of its user.
func (all *callers) inform(key string, info *authenticationv1.UserInfo) {
	all.edit(func(ch *change) {
		c := ch.accepted[key]
		if c == nil || c.User != info.Username {
			return
		}
		before := encode(c)
		c.Info = info
		if after := encode(c); !bytes.Equal(before, after) {
			ch.entries[key] = after
		}
	})
}

// refuse records the apiserver's "no" to a token that it has accepted before, or that the cluster has signed.
// inferPod says that the reason can only be the token's expiry, its audience, or the end of what it is bound to.
func (all *callers) refuse(key string, token *caller, now time.Time, inferPod bool) {
	all.edit(func(ch *change) {
		expired := token.expired(now)
		for other, c := range ch.accepted {
			switch {
			case other != key && (c.Content == "" || c.Content != token.Content):
			case expired && c.Tracked:
				// As at the apiserver, its watches go on. Its rights wait for its successor.
				ch.forget(other)
			case expired:
				close(c.revoked)
				ch.forget(other)
			default:
				ch.revoke(other)
			}
		}
		if !inferPod {
			return
		}
		var upTo int64
		if expired {
			upTo = token.Expires
		}
		ch.refusePod(token, upTo)
	})
}

func (all *callers) endIdentity(identity string) {
	all.edit(func(ch *change) {
		for key, c := range ch.accepted {
			if c.Identity == identity {
				ch.revoke(key)
				ch.refusePod(c, 0)
			}
		}
	})
}

// refusePod keeps one refusal for all of a pod's tokens with one issuer and audience, and ends those that it holds for.
func (ch *change) refusePod(token *caller, upTo int64) {
	a := token.Account
	if a == nil || a.Binding == "" {
		return
	}
	key := fmt.Sprintf("refused %x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q", a.Binding, a.Issuer, a.Audiences)))
	old := ch.refusals[key]
	if old != nil && (old.UpTo == 0 || upTo != 0 && upTo <= old.UpTo) {
		return
	}
	if old == nil {
		ch.makeRoom(ch.refusals, maxRefusals)
	}
	refusal := &caller{User: token.User, Identity: token.Identity, Expires: token.Expires, Account: a, Ended: true, UpTo: upTo, usedAt: time.Now()}
	ch.refusals[key] = refusal
	ch.entries[key] = encode(refusal)
	for other, c := range ch.accepted {
		if upTo == 0 && ch.holdsFor(refusal, c.Account, c.Expires) {
			ch.revoke(other)
		}
	}
}

func (ch *change) forget(key string) {
	delete(ch.accepted, key)
	ch.entries[key] = nil
}

func (ch *change) revoke(key string) {
	c := ch.accepted[key]
	close(c.revoked)
	ch.bereft[c.Identity] = struct{}{}
	ch.forget(key)
}

func (ch *change) makeRoom(table map[string]*caller, limit int) {
	if len(table) < limit {
		return
	}
	counts, most := map[string]int{}, ""
	for _, c := range table {
		counts[c.User]++
		if counts[c.User] > counts[most] {
			most = c.User
		}
	}
	var oldest string
	for key, c := range table {
		o := table[oldest]
		if c.User == most && (o == nil || c.usedAt.Before(o.usedAt) || c.usedAt.Equal(o.usedAt) && c.Expires < o.Expires) {
			oldest = key
		}
	}
	if table[oldest].Ended {
		delete(table, oldest)
		ch.entries[oldest] = nil
		return
	}
	ch.revoke(oldest)
}
