package core

import (
	"crypto/rand"
	"slices"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const key = "a key of more than sixteen bytes"

// confidential is what a node has stored for one caller.
type confidential struct {
	caller  api.Client
	secrets site.Bulk
	// texts must be in no file of an encrypted directory, by what they are.
	texts map[string][]string
}

func storeConfidential(s *site.Site, edge *relay.Edge) confidential {
	s.T.Helper()
	unique := func() string { return strings.ToLower(rand.Text()[:16]) }
	account, _ := s.Reader(unique(), "secrets")
	c := confidential{caller: edge.API.As(account.Token), secrets: s.Bulk("secrets", unique(), 3, 20_000)}
	c.texts = map[string][]string{
		"values": c.secrets.Values(), "names, labels or selectors": {c.secrets.Group},
		"the caller's name": {account.Name}, "private keys": {site.PrivateKeyHeader},
	}
	s.Get(c.caller, c.secrets.Path(0))
	s.Get(c.caller, c.secrets.URI)
	return c
}

func (c confidential) expectUnreadable(s *site.Site, edge *relay.Edge) {
	s.T.Helper()
	files := s.Files(edge.DataDir)
	for what, texts := range c.texts {
		if holding := files.Holding(texts...); len(holding) > 0 {
			s.T.Errorf("%s can be read in %q", what, holding)
		}
	}
}

// expectServed checks that the node has both its data and its identity.
func (c confidential) expectServed(s *site.Site, edge *relay.Edge) {
	s.T.Helper()
	edge.Args = append(edge.Args, "--token=")
	crashOffline(s, edge)
	expectSame(s, c.caller, c.secrets.URI)
	s.Mend(edge)
}

func TestEncryptedDirectoryShowsNoObjectNameGrantOrKey(t *testing.T) {
	s := newSite(t)
	edge := s.Edge(newCloud(s), "edge", s.KeyFlag(key))
	c := storeConfidential(s, edge)
	c.expectUnreadable(s, edge)
	c.expectServed(s, edge)
	s.Must(edge.Stop())
	c.expectUnreadable(s, edge)
	if strings.Contains(edge.Output(), key) || len(s.Files(edge.DataDir).Holding(key)) > 0 {
		t.Error("the key is in the log or in the directory")
	}
}

func TestPlainDirectoryBecomesEncryptedWithoutALink(t *testing.T) {
	s, edge := newRelay(t)
	c := storeConfidential(s, edge)
	edge.Kill()
	plain := s.Files(edge.DataDir)
	c.texts["the plain directory's keys"] = plain.Keys()
	for _, what := range []string{"values", "private keys", "the plain directory's keys"} {
		if len(plain.Holding(c.texts[what]...)) == 0 {
			t.Fatalf("the search does not find %s in a plain directory", what)
		}
	}
	edge.Args = append(edge.Args, s.KeyFlag(key))
	crashOffline(s, edge)
	c.expectUnreadable(s, edge)
	c.expectServed(s, edge)
}

func TestWrongOrMissingKeyIsRefusedWithEveryFileUnchanged(t *testing.T) {
	s := newSite(t)
	edge := s.NewEdge(newCloud(s), "edge")
	keyless, right := edge.Args, s.KeyFlag(key)
	edge.Args = slices.Concat(keyless, []string{right})
	s.Start(edge.Process)
	c := storeConfidential(s, edge)
	expectRefusals := func() {
		for name, flags := range map[string][]string{
			"no key": nil, "a wrong key": {s.KeyFlag(key + "!")}, "an empty file": {s.KeyFlag("")}, "no file": {right + ".absent"},
		} {
			edge.Args = slices.Concat(keyless, flags)
			expectRefusal(s, edge, name)
		}
		edge.Args = slices.Concat(keyless, []string{right})
		c.expectServed(s, edge)
	}
	edge.Kill()
	expectRefusals()
	s.Must(edge.Stop())
	expectRefusals()
}

func expectRefusal(s *site.Site, edge *relay.Edge, given string) {
	s.T.Helper()
	before := s.Files(edge.DataDir)
	if edge.Start(s.T.Context()) == nil {
		s.T.Fatalf("with %s, the edge starts", given)
	}
	if code := edge.Wait(site.Patience); code <= 0 || !strings.Contains(edge.Tail(1), "--encryption-key-file") {
		s.T.Errorf("with %s, the edge ends with %d and says %s", given, code, edge.Tail(1))
	}
	if changed := s.Files(edge.DataDir).Changed(before); len(changed) > 0 {
		s.T.Errorf("with %s, the edge changes %q", given, changed)
	}
}

func TestWhiteSpaceAroundAKeyDoesNotCount(t *testing.T) {
	s := newSite(t)
	edge := s.Edge(newCloud(s), "edge", s.KeyFlag(key+"\n"))
	c := storeConfidential(s, edge)
	for _, content := range []string{key, key + "\r\n"} {
		edge.Args = append(edge.Args, s.KeyFlag(content))
		c.expectServed(s, edge)
	}
	edge.Kill()
	edge.Args = append(edge.Args, s.KeyFlag("fifteen bytes..\r\n"), "--data-dir="+t.TempDir())
	expectRefusal(s, edge, "a short key")
}
