package authz

import (
	"fmt"
	"testing"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/issuer"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func TestIssuerRightsAreTheClasssUnlessTheApiserverHasSaidOtherwise(t *testing.T) {
	const keys = protocol.KeysPath
	documents := map[string][]byte{keys: []byte("old"), issuer.ReadersPath: issuer.Readers{{Path: keys, Class: issuer.ServiceAccounts}}.Document().Body}
	s := nodetest.Store(t)
	load := func() *IssuerRights { return NewIssuerRights(s, func(path string) []byte { return documents[path] }) }
	pod, barred := &authn.Principal{ServiceAccount: true, Identities: []string{"pod"}}, &authn.Principal{ServiceAccount: true, Identities: []string{"barred"}}
	user, granted := &authn.Principal{Identities: []string{"user"}}, &authn.Principal{Identities: []string{"granted"}}
	expect := func(when, want string) {
		t.Helper()
		r := load()
		if got := fmt.Sprint(r.Allows(pod, keys), r.Allows(barred, keys), r.Allows(user, keys), r.Allows(granted, keys), r.Allows(nil, keys)); got != want {
			t.Errorf("%s: got %s, want %s", when, got, want)
		}
	}
	expect("at first", "true true false false false")
	load().Learn(pod, keys, []byte("old"))
	load().Learn(barred, keys, nil)
	load().Learn(granted, keys, []byte("old"))
	expect("after reads", "true false false true false")
	if load().Allows(pod, keys+"/") {
		t.Error("a right holds at another path")
	}
	delete(documents, issuer.ReadersPath)
	expect("when the class has lost its right", "false false false true false")
	documents[keys] = []byte("new")
	expect("with new keys", "false false false false false")
}

func TestRememberedIssuerReadsAreBounded(t *testing.T) {
	s := nodetest.Store(t)
	r := NewIssuerRights(s, func(string) []byte { return nil })
	for i := range maxIssuerReads + 3 {
		r.Learn(&authn.Principal{Identities: []string{fmt.Sprint(i)}}, protocol.KeysPath, []byte("keys"))
	}
	if stored := len(s.Entries(store.IssuerReads)); stored != maxIssuerReads {
		t.Errorf("%d are stored", stored)
	}
}
