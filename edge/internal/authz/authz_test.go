package authz

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/contact"
	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

var (
	app             = &authn.Principal{User: "app", Identities: []string{"id"}}
	shop            = secrets("")
	one, two, other = secrets("metadata.name=one"), secrets("metadata.name=two"), secrets("metadata.name=else")
)

func secrets(fields string) *selector.Selector {
	scope, _ := selector.Parse(protocol.Scope{Version: "v1", Resource: "secrets", Namespace: "shop", Fields: fields})
	return scope
}

// running starts an authorizer on some stored rights, with views of one and two and no link.
func running(t *testing.T, stored map[string][]byte, test func(*Authorizer, *nodetest.Cloud)) {
	nodetest.InBubble(t, func(t *testing.T) {
		cloud, s := nodetest.NewCloud(), nodetest.Store(t)
		s.Save(store.Rights, stored)
		a := New(Options{
			Store: s, Uplink: cloud.Uplink, Contact: contact.New(s, cloud.Uplink, time.Hour, time.Time{}),
			StoredViews: []protocol.Scope{one.Scope(), two.Scope()}, Gone: func(string) {},
		})
		ctx, stop := context.WithCancel(t.Context())
		go func() { _ = a.Run(ctx) }()
		test(a, cloud)
		stop()
		synctest.Wait()
	})
}

func yes(verbs string, scope *selector.Selector) *protocol.Verdict {
	return &protocol.Verdict{Verbs: strings.Split(verbs, ","), Scope: scope.Scope(), Grant: []byte(verbs)}
}

func lost(p *Permit) bool {
	synctest.Wait()
	select {
	case <-p.Lost:
		return true
	default:
		return false
	}
}

func TestWiderYesAnswersOnlyBesideAList(t *testing.T) {
	running(t, nil, func(a *Authorizer, _ *nodetest.Cloud) {
		if a.Learn(app, "get", two, yes("get,watch", shop)) == nil || a.Offline(app, "get", one) != nil {
			t.Error("an older cloud's wider yes must be stored for what was asked alone")
		}
		if a.Learn(app, "watch", shop, yes("watch", shop)) == nil || a.Known(app, "watch", one) != nil || a.Grants().For(one) != nil {
			t.Error("a right to watch must be for its own scope alone")
		}
		a.Learn(app, "list", shop, yes("list,watch", shop))
		if a.Known(app, "watch", one) == nil || a.Known(app, "get", one) != nil || a.Offline(app, "get", one) == nil {
			t.Error("beside a list, a verb must answer narrower reads, and offline any verb")
		}
	})
}

func TestOnlyTheCloudsNoEndsARight(t *testing.T) {
	running(t, nil, func(a *Authorizer, cloud *nodetest.Cloud) {
		permit := a.Learn(app, "watch", shop, yes("list,watch", shop))
		// A later review lacks the verb that an authorizer could not answer for.
		a.Learn(app, "list", shop, yes("list", shop))
		cloud.Answer(func(protocol.Frame) protocol.Frame { return &protocol.Refusal{Reason: protocol.Unavailable} })
		cloud.Connect()
		time.Sleep(time.Minute)
		if lost(permit) || a.Grants().Revoked().Len() != 0 {
			t.Fatal("the right has ended without a no")
		}
		cloud.Answer(func(protocol.Frame) protocol.Frame { return &protocol.Refusal{Reason: protocol.GrantRefused} })
		time.Sleep(time.Minute)
		if !lost(permit) || a.Offline(app, "list", shop) != nil || !a.Grants().Revoked().Has(shop.GVR()) {
			t.Error("the right has outlasted a no")
		}
	})
}

func TestFirstReleasesWideGetBecomesRightsThatTheCloudChecksByName(t *testing.T) {
	stored := `{"identity":"id","scope":{"version":"v1","resource":"secrets","namespace":"shop"},"verbs":["get"],"grant":"Zw==","given":1}`
	running(t, map[string][]byte{"id " + shop.String(): []byte(stored)}, func(a *Authorizer, cloud *nodetest.Cloud) {
		if a.Offline(app, "get", other) == nil || a.Known(app, "get", one) != nil {
			t.Error("until there is a link, the right must serve as it did, and only offline")
		}
		cloud.Answer(func(frame protocol.Frame) protocol.Frame {
			if hold, ok := frame.(*protocol.Hold); ok && hold.Scope != nil && *hold.Scope == one.Scope() {
				return nil
			}
			return &protocol.Refusal{Reason: protocol.GrantRefused}
		})
		cloud.Connect()
		synctest.Wait()
		restarted := New(a.options)
		if restarted.Known(app, "get", one) == nil || restarted.Offline(app, "get", two) != nil || restarted.Offline(app, "get", other) != nil {
			t.Error("of the right, exactly the name that the cloud has not refused must be left")
		}
	})
}
