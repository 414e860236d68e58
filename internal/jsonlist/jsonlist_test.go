package jsonlist

import (
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

func read(list string, maxItem int64) (items []string, version string, err error) {
	meta, err := Read(iotest.OneByteReader(strings.NewReader(list)), maxItem, func(item json.RawMessage) error {
		items = append(items, string(item))
		return nil
	})
	return items, meta.ResourceVersion, err
}

const list = `{"apiVersion":"v1","items":[{"items":[1],"metadata":{"resourceVersion":"1"}},{"a": "]}"}],"kind":"L","metadata":{"resourceVersion":"7"}}`

func TestItemsComeByteForByteWhereverTheMetadataIs(t *testing.T) {
	items, version, err := read(list, 100)
	if got := strings.Join(items, " "); got != `{"items":[1],"metadata":{"resourceVersion":"1"}} {"a": "]}"}` || version != "7" || err != nil {
		t.Errorf("got %s at %s, %v", got, version, err)
	}
	if items, _, err := read(`{"items":null}`, 100); items != nil || err != nil {
		t.Errorf("null gives %q, %v", items, err)
	}
}

func TestListThatIsCutShortIsNeverTakenForWhole(t *testing.T) {
	for length := range len(list) {
		if _, _, err := read(list[:length], 100); err == nil || errors.Is(err, io.EOF) {
			t.Errorf("%s gives %v", list[:length], err)
		}
	}
}

func TestItemOverTheBoundIsAnError(t *testing.T) {
	if _, _, err := read(list, 40); err == nil || !strings.Contains(err.Error(), "over 40 bytes") {
		t.Errorf("got %v", err)
	}
}
