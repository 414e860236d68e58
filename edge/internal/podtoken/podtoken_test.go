package podtoken

import (
	"context"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/pods"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/satoken"
)

const day = 24 * time.Hour

var (
	now  = time.Unix(2e9, 0)
	till = pods.Pod{Namespace: "ns", Name: "till", UID: "u", Account: "sa"}
)

func issued(expires time.Time) string {
	return "header." + base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"iss":"cluster","exp":%d}`, expires.Unix())) + ".signature"
}

func newTokens(t *testing.T, s *store.Store, key string, at time.Time) *Tokens {
	tokens, err := New(Options{Node: "shop", Key: []byte(strings.Repeat(key, 32)), Store: s, Now: func() time.Time { return at }})
	if err != nil {
		t.Fatal(err)
	}
	return tokens
}

func TestStoredTokenIsGivenOnlyWhereItWillLastOrNoOtherWouldDo(t *testing.T) {
	optedOut := till
	optedOut.Labels = map[string]string{pods.OptOutLabel: "false"}
	for _, c := range []struct {
		pod          pods.Pod
		audiences    []string
		lasts, later time.Duration
		stored       bool
	}{
		{till, nil, 365 * day, 30 * day, true}, {till, nil, 365 * day, 350 * day, false}, {till, nil, time.Hour, 0, false}, {till, []string{"cluster"}, time.Hour, 0, false},
		{optedOut, nil, time.Hour, 0, true}, {till, []string{"vault"}, time.Hour, 0, true}, {till, []string{"vault"}, time.Hour, 30 * day, false},
	} {
		s, spec := nodetest.Store(t), authenticationv1.TokenRequestSpec{Audiences: c.audiences}
		newTokens(t, s, "k", now).stored.put("u", spec, issued(now.Add(c.lasts)), now)
		rebooted := newTokens(t, s, "k", now.Add(c.later))
		token, err := rebooted.tokenFor(&c.pod, spec)
		if err != nil || (token == issued(now.Add(c.lasts))) != c.stored || rebooted.Signed(token) == c.stored {
			t.Errorf("%+v: got %s, %v", c, token, err)
		}
	}
}

func TestNodesTokenSaysWhoseItIsAndCountsOnlyUnderItsKey(t *testing.T) {
	s := nodetest.Store(t)
	token, _ := newTokens(t, s, "k", now).tokenFor(&till, authenticationv1.TokenRequestSpec{})
	if claims := satoken.Read(token); claims.User() != "system:serviceaccount:ns:sa" || claims.Pod().UID != "u" || claims.Node != "shop" {
		t.Errorf("it says %+v", claims)
	}
	parts := strings.Split(token, ".")
	forged := parts[0] + "." + base64.RawURLEncoding.EncodeToString([]byte(strings.Replace(satoken.Read(token).Payload, `"sa"`, `"admin"`, 1))) + "." + parts[2]
	if newTokens(t, s, "o", now).Signed(token) || newTokens(t, s, "k", now).Signed(forged) {
		t.Error("another node takes it, or this one a changed one")
	}
}

func TestHourlyTokensOfAYearsLifeSpareTheDisk(t *testing.T) {
	tokens := newTokens(t, nodetest.Store(t), "k", now)
	distinct := map[string]bool{}
	for hour := range 24 * 60 {
		at := now.Add(time.Duration(hour) * time.Hour)
		tokens.stored.put("u", authenticationv1.TokenRequestSpec{}, issued(at.Add(365*day)), at)
		distinct[tokens.stored.get("u", authenticationv1.TokenRequestSpec{})] = true
	}
	if len(distinct) != 2 {
		t.Errorf("%d tokens were stored in 60 days", len(distinct))
	}
}

func TestExchangeIsMadeOnceAndARefusalIsNoFailure(t *testing.T) {
	nodetest.InBubble(t, func(t *testing.T) {
		var calls int
		var failure error
		e := newExchanges(func(context.Context, string, []byte) ([]byte, error) {
			calls++
			return fmt.Appendf(nil, `{"spec":{"expirationSeconds":3600},"status":{"token":"t%d"}}`, calls), failure
		})
		claims := &satoken.Claims{Bound: []satoken.Object{{Name: "sa"}, {Resource: "pods", UID: "u"}}}
		for _, step := range []struct {
			wait    time.Duration
			failure error
			want    string
		}{
			{0, uplink.ErrOffline, "failed"}, {0, nil, "t2"}, {29 * time.Minute, nil, "t2"}, {2 * time.Minute, nil, "t3"},
			{time.Hour, apierrors.NewNotFound(schema.GroupResource{}, ""), ""}, {0, nil, ""}, {time.Minute, nil, "t5"},
		} {
			time.Sleep(step.wait)
			failure = step.failure
			got, err := e.tokenFor(t.Context(), claims)
			if err != nil {
				got = "failed"
			}
			if got != step.want {
				t.Errorf("at %+v: got %q", step, got)
			}
		}
	})
}
