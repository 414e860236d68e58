package discovery

import (
	"bytes"

	"github.com/tidwall/gjson"
	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// object is what discovery takes from a CRD or an APIService. Their Go types would bring
// the whole of the extensions' apiserver into the build, so the few fields are read here.
type object struct {
	name        string
	deleted     bool
	hasVersions bool
	served      []string
	// refused says that a CRD's names are another's, so that it is not published.
	refused bool
}

func (o *object) addVersion(name string, served bool) {
	o.hasVersions = true
	if served {
		o.served = append(o.served, name)
	}
}

func (o *object) addCondition(kind, status string) {
	o.refused = o.refused || kind == "NamesAccepted" && status == "False"
}

// readObject returns the zero value for what it cannot read.
func readObject(answer []byte) (o object) {
	if wrapped, isProtobuf := bytes.CutPrefix(answer, []byte("k8s\x00")); isProtobuf {
		return readProtobuf(wrapped)
	}
	text, err := yaml.ToJSON(answer)
	if err != nil || !gjson.ValidBytes(text) {
		return o
	}
	parsed := gjson.ParseBytes(text)
	o.name, o.deleted = parsed.Get("metadata.name").Str, parsed.Get("metadata.deletionTimestamp").Exists()
	for _, version := range parsed.Get("spec.versions").Array() {
		o.addVersion(version.Get("name").Str, version.Get("served").Bool())
	}
	for _, condition := range parsed.Get("status.conditions").Array() {
		o.addCondition(condition.Get("type").Str, condition.Get("status").Str)
	}
	return o
}

// The numbers of the fields in a CRD's messages.
const (
	specField, statusField = 2, 3
	versionsField          = 7
	nameField, servedField = 1, 2

	conditionsField                          = 1
	conditionTypeField, conditionStatusField = 1, 2
)

func readProtobuf(wrapped []byte) (o object) {
	var envelope runtime.Unknown
	var meta metav1.PartialObjectMetadata
	if envelope.Unmarshal(wrapped) != nil || meta.Unmarshal(envelope.Raw) != nil {
		return o
	}
	o.name, o.deleted = meta.Name, meta.DeletionTimestamp != nil
	for _, version := range message(envelope.Raw).field(specField).fields(versionsField) {
		o.addVersion(string(version.field(nameField)), bytes.Equal(version.field(servedField), []byte{1}))
	}
	for _, condition := range message(envelope.Raw).field(statusField).fields(conditionsField) {
		o.addCondition(string(condition.field(conditionTypeField)), string(condition.field(conditionStatusField)))
	}
	return o
}

// message is a protobuf message, or the value of a field.
type message []byte

func (m message) fields(wanted protowire.Number) (values []message) {
	for len(m) > 0 {
		number, kind, length := protowire.ConsumeField(m)
		if length < 0 {
			return nil
		}
		value := m[protowire.SizeTag(number):length]
		if kind == protowire.BytesType {
			value, _ = protowire.ConsumeBytes(value)
		}
		if number == wanted {
			values = append(values, value)
		}
		m = m[length:]
	}
	return values
}

func (m message) field(wanted protowire.Number) message {
	if values := m.fields(wanted); len(values) > 0 {
		return values[0]
	}
	return nil
}
