package forward

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// maxAnswer is how much of a write's answer is read to find its version.
const maxAnswer = 4 << 20

// settle holds a write's answer until the node can be told how far its views must be to show it.
func (f *Forwarder) settle(s *exchange.Stream, info *request.RequestInfo, response *http.Response) (written []protocol.Written, body io.Reader, err error) {
	answer, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	if err != nil {
		return nil, nil, fmt.Errorf("the apiserver's answer broke off: %w", err)
	}
	for _, w := range writesOf(info, answer) {
		if version, viewable := f.center.Settle(s.Context(), s.Session, w); viewable {
			written = append(written, protocol.Written{Scope: w.Scope.Scope(), Version: version})
		}
	}
	return written, io.MultiReader(bytes.NewReader(answer), response.Body), nil
}

func writesOf(info *request.RequestInfo, answer []byte) (writes []dynamiccontroller.Write) {
	meta, name := metadataOf(answer), info.Name
	if info.Verb == "create" && name == "" {
		name = meta.Name
	}
	w := dynamiccontroller.Write{UID: string(meta.UID)}
	// The answer to a deletion, or to the update that removes a last finalizer, has an older version.
	if info.Verb != "delete" && info.Verb != "deletecollection" && meta.DeletionTimestamp == nil {
		w.Version, _ = record.ParseVersion(meta.ResourceVersion) // 0 means unknown
	}
	scope := protocol.Scope{Group: info.APIGroup, Version: info.APIVersion, Resource: info.Resource, Namespace: info.Namespace}
	if name != "" {
		scope.Fields = fields.OneTermEqualSelector(selector.NameField, name).String()
	}
	groups := []string{scope.Group}
	switch {
	case scope.Group == "" && scope.Resource == "namespaces":
		scope.Namespace = ""
	case scope.Group == "" && scope.Resource == "bindings":
		scope.Resource = "pods"
	case scope.Resource == "events" && (scope.Group == "" || scope.Group == "events.k8s.io"):
		groups = []string{"", "events.k8s.io"} // one set of objects under two names
	}
	for _, scope.Group = range groups {
		if w.Scope, _ = selector.Parse(scope); w.Scope != nil { // no view has a scope that does not parse
			writes = append(writes, w)
		}
	}
	return writes
}

// metadataOf returns what the answer tells of the object. Of a Status that is at most its UID.
func metadataOf(answer []byte) metav1.ObjectMeta {
	var object metav1.PartialObjectMetadata
	if wrapped, isProtobuf := bytes.CutPrefix(answer, []byte("k8s\x00")); isProtobuf {
		var unknown runtime.Unknown
		var status metav1.Status
		switch {
		case unknown.Unmarshal(wrapped) != nil:
		case unknown.Kind != "Status" && object.Unmarshal(unknown.Raw) == nil:
			return object.ObjectMeta
		case unknown.Kind == "Status" && status.Unmarshal(unknown.Raw) == nil && status.Details != nil:
			return metav1.ObjectMeta{UID: status.Details.UID}
		}
		return metav1.ObjectMeta{}
	}
	at := "metadata"
	if gjson.GetBytes(answer, "kind").Str == "Status" {
		at = "details"
	}
	if json.Unmarshal([]byte(gjson.GetBytes(answer, at).Raw), &object.ObjectMeta) != nil {
		return metav1.ObjectMeta{}
	}
	return object.ObjectMeta
}
