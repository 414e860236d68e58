package overlay

import (
	"encoding/json"

	"github.com/tidwall/sjson"
)

// set returns an object with one member replaced. All else stays as the apiserver wrote it, fields of later releases too.
func set[Value any](object []byte, path string, value Value) []byte {
	text, _ := json.Marshal(value) //nolint:errchkjson // the API's own types
	return setRaw(object, path, text)
}

func setRaw(object []byte, path string, text []byte) []byte {
	changed, err := sjson.SetRawBytes(object, path, text)
	if err != nil {
		return object // the paths are constants, and valid
	}
	return changed
}
