package source

import (
	"encoding/json"
	"strings"
	"testing"
)

const (
	tableType = `{"kind":"Table","apiVersion":"meta.k8s.io/v1",`
	columns   = `"columnDefinitions":[{"name":"Name","type":"string","format":"name","description":"","priority":0}]`
	firstRow  = `{"cells":["x",12345678],"object":{"metadata":{"resourceVersion":"3"}}}`
	secondRow = `{"cells":["y",null],"object":{"metadata":{"resourceVersion":"5"}}}`
	table     = tableType + `"unknown":{"rows":[1]},"metadata":{"resourceVersion":"9"},` + columns + `,"rows":[` + firstRow + "," + secondRow + "]}"
)

func rowsOf(text string) (string, uint64, error) {
	var to client
	version, err := sendRows(json.NewDecoder(strings.NewReader(text)), &to)
	return to.String(), version, err
}

func TestEachRowBecomesATableAndOnlyTheFirstHasTheColumns(t *testing.T) {
	want := "ADDED " + tableType + `"metadata":{"resourceVersion":"3"},` + columns + `,"rows":[` + firstRow + "]}, " +
		"ADDED " + tableType + `"metadata":{"resourceVersion":"5"},"columnDefinitions":null,"rows":[` + secondRow + "]}, "
	if got, version, err := rowsOf(table); got != want || version != 9 || err != nil {
		t.Errorf("got version %d, %v and\n%s\nwant\n%s", version, err, got, want)
	}
}

func TestTableWithoutRowsGivesItsVersion(t *testing.T) {
	for _, rows := range []string{"null", "[]"} {
		if got, version, err := rowsOf(`{"rows":` + rows + `,"metadata":{"resourceVersion":"9"}}`); got != "" || version != 9 || err != nil {
			t.Errorf("%s gives %q, version %d and %v", rows, got, version, err)
		}
	}
}

func TestTableThatIsCutOffAnywhereIsAnError(t *testing.T) {
	for end := range len(table) {
		if _, _, err := rowsOf(table[:end]); err == nil {
			t.Errorf("%s is taken", table[:end])
		}
	}
}
