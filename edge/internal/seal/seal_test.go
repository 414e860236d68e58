package seal

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func keyOf(secret string) Key {
	key, _ := NewKey([]byte(secret))
	return key
}

func TestOnlyWhatWasSealedOpensAndOnlyInItsContext(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		content, context := rapid.SliceOf(rapid.Byte()).Draw(t, "content"), []byte("here")
		for _, key := range []Key{{}, keyOf("right")} {
			sealed := key.Seal(slices.Clone(content), context)
			if got, err := key.Open(slices.Clone(sealed), context); err != nil || !bytes.Equal(got, content) {
				t.Fatalf("got %q and %v", got, err)
			}
			at, flipped := rapid.IntRange(0, len(sealed)-1).Draw(t, "at"), slices.Clone(sealed)
			flipped[at] ^= 1
			_, damaged := key.Open(flipped, context)
			_, cut := key.Open(slices.Clone(sealed[:at]), context)
			_, elsewhere := key.Open(slices.Clone(sealed), []byte("there"))
			_, wrongKey := keyOf("wrong").Open(sealed, context)
			for i, err := range []error{damaged, cut, elsewhere, wrongKey} {
				if !errors.Is(err, ErrDamaged) {
					t.Fatalf("case %d gives %v", i, err)
				}
			}
		}
	})
}

func TestKeyHidesContentAndNames(t *testing.T) {
	key, text := keyOf("right"), "the same secret text"
	first, second := key.Seal([]byte(text), nil), key.Seal([]byte(text), nil)
	if bytes.Contains(first, []byte(text)) || bytes.Equal(first, second) || bytes.Equal(key.Name([]byte(text)), Key{}.Name([]byte(text))) {
		t.Error("something can be read or recognised without the key")
	}
}

func TestKeyTakesOverPlainDataAndItsOwnAlone(t *testing.T) {
	right := keyOf("right")
	if right.Check(0) != nil || right.Check(right.ID()) != nil || keyOf("wrong").Check(right.ID()) == nil || (Key{}).Check(right.ID()) == nil {
		t.Error("the wrong keys are taken")
	}
}

func TestKeyFileCountsWithoutTheSpaceAroundIt(t *testing.T) {
	const secret = "0123456789abcdef"
	path := filepath.Join(t.TempDir(), "key")
	for text, taken := range map[string]bool{secret: true, "\ufeff " + secret + "\r\n": true, secret[1:] + "\n": false, "": false} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if key, err := ReadKey(path); (err == nil) != taken || taken && key.ID() != keyOf(secret).ID() {
			t.Errorf("%q gives key %d and %v", text, key.ID(), err)
		}
	}
}
