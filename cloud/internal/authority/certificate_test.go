package authority

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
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
