package protocol

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

var scope = Scope{"apps", "v1", "deployments", "shop", "a=b", "metadata.name=c"}

// frames has every frame type as it was first released, and then with each field that came later.
var frames = []Frame{
	&Subscribe{Scope: scope, Grant: []byte{1}, Version: 2, Digest: Digest{3, 4}, Floor: 5, Resource: 6, Compare: true, Once: true},
	&Resource{"Mouse", "Nest", true, true, []Field{{"a", []string{"b"}, "c"}}, []Column{{"a", "b", "c", "d", 1, "e"}}, nil},
	&Snapshot{true, Hashes{1, 2}}, &Want{[]byte{1}, Hashes{2}}, &Chunk{[][]byte{[]byte("{}")}}, &Commit{1, Digest{2, 3}, Hashes{4}, 0, false}, &Live{Version: 1, Digest: Digest{2, 3}},
	&Put{[]byte("{}")}, &Patch{"a/b", []byte{1}, 2, ""}, &Remove{Key: "a/b", Version: 1}, &Progress{1}, &Poll{},
	&Review{Token: "t", AsNode: true, Verb: "get", Scope: scope},
	&Verdict{User: "u", Identity: []byte{1}, Verbs: []string{"get"}, Scope: scope, Grant: []byte{2}, Reason: "r", Audiences: []string{"a"}},
	&Request{Method: "GET", URI: "/\xff", Header: map[string][]string{"A": {"b"}}, Body: []byte{1}, Token: "t", AsNode: true},
	&Response{200, map[string][]string{"A": {"b"}}, []Written{{scope, 1}}},
	&Body{Data: []byte{1}, End: true}, &Credit{Bytes: 1}, &Discover{&Hashes{1}}, &Documents{1, []Document{{"/api", "a/b", []byte{1}}}, Hashes{2}},
	&Refusal{NotFound, "m", true}, &Cancel{}, &Hold{Grant: []byte{1}, Verbs: []string{"get"}}, &Certify{CSR: []byte{1}}, &Certificate{PEM: []byte{1}}, &Renewal{[]byte{1}},
	&Message{"m", []byte{1}, 2}, &Receipt{2, "p"},
	&ClusterState{true, 1}, &Signer{1, true},
	&Review{Follow: true, Stranger: true}, &Verdict{Tracked: true, Followed: true, Personal: true}, &Hold{Scope: &scope},
	&Certificate{Signer: 1}, &Certify{Current: []byte{1}},
	&Subscribe{Metadata: true, OfferFrom: 1, MaxReplay: 2}, &Offer{1, 2, 3, 4}, &Accept{}, &Live{Lag: 1}, &Remove{More: true},
	&Confirm{scope, []byte{1}}, &Confirmed{1, true}, &Request{Narrow: true}, &Commit{Lag: 1},
	&Subscribe{Patient: true, Warnings: true}, &Unsynced{"c", true}, &Resource{Warnings: []string{"w"}},
	&Request{Upgrade: "u", More: true, Length: 1}, &Body{Trailer: map[string][]string{"A": {"b"}}}, &Credit{End: true},
	&Request{Kubelet: true}, &Trust{}, &Roots{[]byte{1}, 2},
	&Subscribe{Abridged: true, Siblings: true}, &Commit{Same: true}, &Live{Same: true}, &Patch{Sibling: "s"},
	&Channel{"t", true, true, [16]byte{1}, Turn{EditedOwn, []byte{2}, true}}, &Turn{EditedPeers, []byte{1}, true},
	&Resume{
		[]Pattern{{&Subscribe{Once: true}, &Hold{Verbs: []string{"get"}}, []byte{1}, []byte{2}, []byte{3}}}, []uint32{0},
		[]int64{1}, []int64{2}, []int64{3}, []string{"f"}, Hashes{4}, []int64{-5}, []uint64{7},
	},
}

// The frames in testdata are what released nodes and clouds send. Add to that file, and never change a line.
func TestFramesOfEveryReleaseAreUnderstood(t *testing.T) {
	text, err := os.ReadFile("testdata/frames.hex")
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.Fields(string(text))
	var lastTag byte
	for i, frame := range frames {
		lastTag = max(lastTag, frame.tag()%tagTurn)
		if i >= len(lines) {
			t.Errorf("testdata lacks %T:\n%x", frame, []byte(Encode(frame)))
			continue
		}
		released, _ := hex.DecodeString(lines[i])
		for _, encoded := range []Encoded{released, Encode(frame)} {
			if got, err := Decode(encoded, MaxUpstream); err != nil || !reflect.DeepEqual(got, frame) {
				t.Errorf("%x decodes to %+v, %v; want %+v", []byte(encoded), got, err, frame)
			}
		}
	}
	if _, err := Decode(Encoded{lastTag + 1, 0xa0}, MaxUpstream); !errors.Is(err, ErrUnknownFrame) {
		t.Errorf("a frame type is missing from this test, or an unknown one gives %v", err)
	}
}

func allocated(do func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	do()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestBombsAreRefusedWithoutTheAllocation(t *testing.T) {
	honest := Encode(&Put{make([]byte, 30<<20)})
	_, n := binary.Uvarint(honest[1:])
	liar := Encoded(append(binary.AppendUvarint([]byte{honest[0]}, 1000), honest[1+n:]...))
	base := make([]byte, 1<<20)
	copies := func(size uint64) []byte {
		delta := binary.AppendUvarint(nil, size)
		for i := range int64(1000) {
			delta = binary.AppendVarint(binary.AppendUvarint(append(delta, 0), 1<<20), -min(i, 1)<<20)
		}
		return delta
	}
	oversized := make(Encoded, MaxUpstream+1)
	_, _ = Decode(Encode(&Put{make([]byte, 1000)}), MaxUpstream) // the decoder's own memory is no bomb's
	for name, refuse := range map[string]func() error{
		"a frame over the limit":        func() error { _, err := Decode(oversized, MaxUpstream); return err },
		"a bomb that declares its size": func() error { _, err := Decode(honest, MaxUpstream); return err },
		"a bomb that lies":              func() error { _, err := Decode(liar, MaxUpstream); return err },
		"an array that claims to be huge": func() error {
			_, err := Decode(Encoded{tagChunk, 0xa1, 1, 0x9a, 0x7f, 0xff, 0xff, 0xff}, MaxUpstream)
			return err
		},
		"a delta that declares a gigabyte": func() error { _, err := Apply(base, copies(1000<<20)); return err },
		"a delta that lies":                func() error { _, err := Apply(base, copies(20<<20)); return err },
	} {
		var err error
		if bytes := allocated(func() { err = refuse() }); err == nil || bytes > 1<<20 {
			t.Errorf("%s: %v, after allocating %d bytes", name, err, bytes)
		}
	}
}

func TestDeltaRebuildsAnyEdit(t *testing.T) {
	text := rapid.SliceOfN(rapid.ByteRange('a', 'd'), 0, 400)
	rapid.Check(t, func(t *rapid.T) {
		base := text.Draw(t, "base")
		target := slices.Clone(base)
		for range rapid.IntRange(0, 4).Draw(t, "edits") {
			from := rapid.IntRange(0, len(target)).Draw(t, "from")
			target = slices.Replace(target, from, rapid.IntRange(from, len(target)).Draw(t, "to"), text.Draw(t, "new")...)
		}
		if got, err := Apply(base, Diff(base, target)); err != nil || !bytes.Equal(got, target) {
			t.Fatalf("got %q, %v", got, err)
		}
	})
}

// endpoints is a repetitive object, and the same with one part changed and its version a digit longer.
func endpoints() (base, target []byte) {
	base = []byte(`{"metadata":{"resourceVersion":"999"},"endpoints":[`)
	for i := range 100 {
		base = fmt.Appendf(base, `{"addresses":["10.1.%d.7"],"conditions":{"ready":true},"targetRef":{"kind":"Pod","name":"web-%x"}},`, i, DigestOf(base).Hash())
	}
	return base, []byte(strings.NewReplacer("999", "1000", `50.7"],"conditions":{"ready":true`, `50.7"],"conditions":{"ready":false`).Replace(string(base)))
}

func TestDeltaOfASmallChangeIsSmall(t *testing.T) {
	if delta := Diff(endpoints()); len(delta) > 48 {
		t.Errorf("the delta is %d bytes: %q", len(delta), delta)
	}
}

func TestJoinTokenIsReadAsPeoplePasteIt(t *testing.T) {
	want := JoinToken{strings.Repeat("a", 64), strings.Repeat("b", 12), strings.Repeat("c", 32)}
	for _, text := range []string{want.Text(), " " + want.Text() + "\r\n", "\ufeff" + want.Text() + "\n"} {
		if got, err := ParseJoinToken(text); got != want || err != nil {
			t.Errorf("%q gives %v, %v", text, got, err)
		}
	}
	if _, err := ParseJoinToken(want.Text()[1:]); err == nil || strings.Contains(err.Error(), "cccc") {
		t.Errorf("a token cut short gives %v", err)
	}
}

func FuzzDecode(f *testing.F) {
	for _, frame := range append(slices.Clone(frames), &Put{bytes.Repeat([]byte("ab"), 500)}) {
		f.Add([]byte(Encode(frame)))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		frame, err := Decode(data, 1<<16)
		if err != nil {
			return
		}
		once := Encode(frame)
		if again, err := Decode(once, MaxUpstream); err != nil || !bytes.Equal(Encode(again), once) {
			t.Fatalf("%+v does not survive encoding: %v", frame, err)
		}
	})
}

func FuzzApply(f *testing.F) {
	base, target := endpoints()
	f.Add(base[:300], Diff(base[:300], target[:400]))
	f.Fuzz(func(t *testing.T, base, data []byte) {
		size, _ := binary.Uvarint(data)
		if got, err := Apply(base, data); err == nil && uint64(len(got)) != size {
			t.Fatalf("got %d bytes, and the delta declares %d", len(got), size)
		}
		if got, err := Apply(base, Diff(base, data)); err != nil || !bytes.Equal(got, data) {
			t.Fatalf("got %q, %v", got, err)
		}
	})
}

func BenchmarkDiff(b *testing.B) {
	base, target := endpoints()
	b.ReportAllocs()
	b.SetBytes(int64(len(target)))
	for b.Loop() {
		Encode(&Patch{Key: "shop/web", Delta: Diff(base, target)})
	}
}

func BenchmarkApply(b *testing.B) {
	base, target := endpoints()
	delta := Diff(base, target)
	b.ReportAllocs()
	b.SetBytes(int64(len(target)))
	for b.Loop() {
		if _, err := Apply(base, delta); err != nil {
			b.Fatal(err)
		}
	}
}
