package record

import (
	"testing"

	"github.com/metarelay/metarelay/pkg/protocol"
)

func TestMetadataKeepsTheTypeAndTheMetadataByteForByte(t *testing.T) {
	const metadata = `"metadata":{"name":"p","namespace":"a","resourceVersion":"7","labels":{"x":"\u003c é"}}`
	const want = `{"kind":"Pod","apiVersion":"v1",` + metadata + "}"
	whole, err := Parse([]byte(`{"apiVersion":"v1","spec":{"nodeName":"n","kind":"Other","metadata":{"name":"q"}},"kind":"Pod",` + metadata + "}"))
	if err != nil {
		t.Fatal(err)
	}
	partial := whole.Metadata()
	if string(partial.JSON) != want || partial.Digest != protocol.DigestOf([]byte(want)) || partial.Key != "a/p" || partial.Version != 7 {
		t.Errorf("got %s", partial.JSON)
	}
	if whole.MetadataSize != len(metadata)-len(`"metadata":`) {
		t.Errorf("its size is given as %d", whole.MetadataSize)
	}
}
