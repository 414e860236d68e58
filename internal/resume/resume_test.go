package resume

import (
	"crypto/sha256"
	"fmt"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/pkg/protocol"
)

func named(name string) (*protocol.Subscribe, *protocol.Hold) {
	fields, mac := "metadata.name="+name, sha256.Sum256([]byte(name))
	grant := slices.Concat(mac[:grantHead], []byte("a user, their groups and a resource"), []byte{byte(len(fields))}, []byte(fields), []byte("verbs"))
	subscribe := &protocol.Subscribe{
		Scope: protocol.Scope{Version: "v1", Resource: "secrets", Namespace: "shop", Fields: fields},
		Grant: grant, Version: 1000, Floor: 2000, Digest: protocol.DigestOf(mac[:]), Patient: true,
	}
	return subscribe, &protocol.Hold{Grant: grant, Verbs: []string{"get", "list", "watch"}}
}

func unpacked(t rapid.TB, encoded protocol.Encoded) map[uint64]protocol.Frame {
	frame, err := protocol.Decode(encoded, protocol.MaxUpstream)
	if err != nil {
		t.Fatal(err)
	}
	got := map[uint64]protocol.Frame{}
	resumed, _ := frame.(*protocol.Resume)
	if err := Unpack(resumed, func(o Opening) error { got[o.Stream] = o.Frame; return nil }); err != nil {
		t.Fatal(err)
	}
	return got
}

func TestOpeningsArriveWithOnlyTheirDigestsAbridged(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var openings []Opening
		want := map[uint64]protocol.Frame{}
		for _, stream := range rapid.SliceOfDistinct(rapid.Uint64(), rapid.ID).Draw(t, "streams") {
			subscribe, hold := named(rapid.StringMatching("[ab]{0,2}").Draw(t, "name"))
			if rapid.Bool().Draw(t, "holds") {
				openings, want[stream] = append(openings, Opening{stream, hold}), hold
				continue
			}
			subscribe.Version, subscribe.Floor, subscribe.Metadata = rapid.Uint64().Draw(t, "version"), rapid.Uint64().Draw(t, "floor"), rapid.Bool().Draw(t, "metadata")
			subscribe.Grant = subscribe.Grant[:rapid.IntRange(1, len(subscribe.Grant)).Draw(t, "grant")]
			abridged := *subscribe
			abridged.Digest[1], abridged.Abridged = 0, true
			openings, want[stream] = append(openings, Opening{stream, subscribe}), &abridged
		}
		if got := unpacked(t, protocol.Encode(Pack(openings))); !reflect.DeepEqual(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestNameCostsItsSignatureAndHalfItsDigest(t *testing.T) {
	const names = 512
	var openings []Opening
	for i := range uint64(names) {
		subscribe, hold := named(fmt.Sprint("secret-", i))
		openings = append(openings, Opening{2 + i, subscribe}, Opening{2 + names + i*37%names, hold})
	}
	if each := len(protocol.Encode(Pack(openings))) / names; each > 30 {
		t.Errorf("each takes %d bytes", each)
	}
}

func TestShortColumnsAreRefused(t *testing.T) {
	subscribe, hold := named("a")
	for name, damage := range map[string]func(*protocol.Resume){
		"patterns": func(r *protocol.Resume) { r.Patterns = nil },
		"holds":    func(r *protocol.Resume) { r.Holds = nil },
		"fields":   func(r *protocol.Resume) { r.Fields = nil },
		"heads":    func(r *protocol.Resume) { r.GrantHeads = r.GrantHeads[1:] },
	} {
		r := Pack([]Opening{{2, subscribe}, {3, hold}})
		damage(r)
		if err := Unpack(r, func(Opening) error { t.Errorf("without its %s, a stream is opened", name); return nil }); err == nil {
			t.Errorf("without its %s, it is taken", name)
		}
	}
}
