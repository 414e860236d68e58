package resume

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/pkg/protocol"
)

func sign(body []byte) []byte {
	sum := sha256.Sum256(body)
	return sum[:signatureSize]
}

func named(name string) (*protocol.Subscribe, *protocol.Hold) {
	fields := "metadata.name=" + name
	body := slices.Concat([]byte("a user, their groups and a resource"), []byte{byte(len(fields))}, []byte(fields), []byte("verbs"))
	grant := slices.Concat(sign(body), body)
	subscribe := &protocol.Subscribe{
		Scope: protocol.Scope{Version: "v1", Resource: "secrets", Namespace: "shop", Fields: fields},
		Grant: grant, Version: 1000, Floor: 2000, Digest: protocol.DigestOf(body), Patient: true,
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
	openings, err := Unpack(resumed, sign)
	if err != nil {
		t.Fatal(err)
	}
	for _, o := range openings {
		got[o.Stream] = o.Frame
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
				openings, want[stream] = append(openings, Opening{Stream: stream, Frame: hold}), hold
				continue
			}
			subscribe.Version, subscribe.Floor, subscribe.Metadata = rapid.Uint64().Draw(t, "version"), rapid.Uint64().Draw(t, "floor"), rapid.Bool().Draw(t, "metadata")
			if rapid.Bool().Draw(t, "wider grant") {
				subscribe.Scope.Fields += ",type=Opaque"
			}
			abridged := *subscribe
			abridged.Digest[1], abridged.Abridged = 0, true
			openings, want[stream] = append(openings, Opening{Stream: stream, Frame: subscribe}), &abridged
		}
		if got := unpacked(t, protocol.Encode(Pack(openings))); !reflect.DeepEqual(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestNameCostsLittleMoreThanHalfItsDigest(t *testing.T) {
	const names = 512
	var openings []Opening
	for i := range uint64(names) {
		subscribe, hold := named(fmt.Sprint("secret-", i))
		openings = append(openings, Opening{Stream: 2 + i, Frame: subscribe}, Opening{Stream: 2 + names + i*37%names, Frame: hold})
	}
	if each := len(protocol.Encode(Pack(openings))) / names; each > 14 {
		t.Errorf("each takes %d bytes", each)
	}
}

func TestShortColumnsAreRefused(t *testing.T) {
	subscribe, hold := named("a")
	for name, damage := range map[string]func(*protocol.Resume){
		"patterns": func(r *protocol.Resume) { r.Patterns = nil },
		"holds":    func(r *protocol.Resume) { r.Holds = nil },
		"fields":   func(r *protocol.Resume) { r.Fields = nil },
	} {
		r := Pack([]Opening{{Stream: 2, Frame: subscribe}, {Stream: 3, Frame: hold}})
		damage(r)
		if _, err := Unpack(r, sign); err == nil {
			t.Errorf("without its %s, it is taken", name)
		}
	}
}

func TestNodeGetsNoSignatureThatItDoesNotKnow(t *testing.T) {
	own, _ := named("a")
	forged, _ := named("b")
	copy(forged.Grant, own.Grant[:signatureSize])
	otherPattern, _ := named("longer")
	for _, frames := range [][]*protocol.Subscribe{{forged}, {own, forged}, {own, forged, forged}} {
		openings := []Opening{{Stream: 2, Frame: otherPattern}}
		for _, frame := range frames {
			openings = append(openings, Opening{Stream: uint64(len(openings)) + 2, Frame: frame})
		}
		for stream, frame := range unpacked(t, protocol.Encode(Pack(openings))) {
			got, _ := frame.(*protocol.Subscribe)
			if valid := bytes.HasPrefix(got.Grant, sign(got.Grant[signatureSize:])); valid != (stream == 2) {
				t.Errorf("among %d, the grant for %s is valid: %v", len(frames), got.Scope.Fields, valid)
			}
		}
	}
}

func TestSmallResumeCannotGrowWithoutBound(t *testing.T) {
	for name, grant := range map[string][]byte{"many": nil, "large": make([]byte, 1<<20)} {
		const entries = protocol.MaxStreams + 1
		r := &protocol.Resume{Patterns: []protocol.Pattern{{Hold: &protocol.Hold{}, Grant: grant}}, Entries: make([]uint32, entries), Holds: make([]int64, entries)}
		if _, err := Unpack(r, sign); !errors.Is(err, protocol.ErrTooLarge) {
			t.Errorf("%s openings give %v", name, err)
		}
	}
}
