package authority

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	certutil "k8s.io/client-go/util/cert"
)

func TestCertificateClaimsOnlyItsOwnNameAndNeverOneThatWasRevoked(t *testing.T) {
	joined := nodeSecret("a", "first")
	revoked := joined.DeepCopy()
	revoked.Data[keyRevoked] = now()
	pardoned := succeeding(revoked, "a", "second")
	for what, c := range map[string]struct {
		known     *corev1.Secret
		name, pin string
		want      error
	}{
		"a new node":                      {nil, "a", "first", nil},
		"another name":                    {nil, "b", "first", Denial(`the certificate is for node "a", not "b"`)},
		"a lost answer":                   {joined, "a", "first", nil},
		"an emptied data directory":       {joined, "a", "second", nil},
		"the key that was displaced":      {succeeding(joined, "a", "second"), "a", "first", ErrDisplaced},
		"a revoked key":                   {revoked, "a", "first", errRevoked},
		"a new key after a revocation":    {revoked, "a", "second", errRevoked},
		"a new key after a pardon":        {pardoned, "a", "third", errOnceRevoked},
		"a new key long after a pardon":   {succeeding(pardoned, "a", "third"), "a", "fourth", errOnceRevoked},
		"the key that a token has let in": {pardoned, "a", "second", nil},
	} {
		if got := (shownCertificate{name: "a"}).mayClaim(t.Context(), claim{c.name, c.pin, c.known}); !errors.Is(got, c.want) {
			t.Errorf("%s: got %v, want %v", what, got, c.want)
		}
	}
}

func TestNoJoinCAIsLostInSilence(t *testing.T) {
	chain, _, err := certutil.GenerateSelfSignedCertKey("node", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	ca := string(chain[strings.LastIndex(string(chain), "-----BEGIN"):])
	for what, c := range map[string]struct{ text, want string }{
		"two":                    {ca + ca, ""},
		"with comments":          {"# ours\n" + ca + "\n# theirs\n" + ca, ""},
		"a mark in the middle":   {ca + "\ufeff" + ca, "only 1 of its 2"},
		"the second indented":    {ca + "  " + ca, "only 1 of its 2"},
		"no newline between two": {strings.TrimSpace(ca) + ca, "of its 2"},
		"no PEM":                 {"MIIB", "must have PEM"},
	} {
		file := filepath.Join(t.TempDir(), "ca.crt")
		if err := os.WriteFile(file, []byte(c.text), 0o600); err != nil {
			t.Fatal(err)
		}
		all, err := ReadJoinCAs(file)
		if c.want == "" && len(all) != 2 || c.want != "" && (err == nil || !strings.Contains(err.Error(), c.want)) {
			t.Errorf("%s: got %d and %v", what, len(all), err)
		}
	}
}
