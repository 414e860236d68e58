package sites

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const protobufMagic = "k8s\x00"

func itemsField(list runtime.TypeMeta) protowire.Number {
	if list.APIVersion == metav1.GroupName+"/v1beta1" {
		return 1
	}
	return 2
}

type message interface {
	Marshal() ([]byte, error)
	Unmarshal([]byte) error
	Reset()
}

func (f *Filter) protobufEvent(ctx context.Context, from io.Reader) ([]byte, error) {
	var size uint32
	if err := binary.Read(from, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	if size > protocol.MaxDownstream {
		return nil, fmt.Errorf("an event is %w", protocol.ErrTooLarge)
	}
	frame := make([]byte, size)
	if _, err := io.ReadFull(from, frame); err != nil {
		return nil, fmt.Errorf("the watch ends inside an event: %s", err.Error())
	}
	var event metav1.WatchEvent
	err := event.Unmarshal(frame)
	if err != nil {
		return nil, err
	}
	if event.Object.Raw, err = f.protobuf(ctx, event.Object.Raw); err != nil {
		return nil, err
	}
	frame, err = event.Marshal()
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(frame))), frame...), err //nolint:gosec // bounded above
}

func (f *Filter) protobuf(ctx context.Context, answer []byte) ([]byte, error) {
	wrapped, found := bytes.CutPrefix(answer, []byte(protobufMagic))
	var envelope runtime.Unknown
	if !found || envelope.Unmarshal(wrapped) != nil {
		return nil, unreadable("broken protobuf")
	}
	var err error
	switch kind, isList := strings.CutSuffix(envelope.Kind, "List"); {
	case kind == "Status":
		return answer, nil
	case isList:
		envelope.Raw, err = f.protobufList(ctx, kind, itemsField(envelope.TypeMeta), envelope.Raw)
	default:
		envelope.Raw, err = f.protobufObject(ctx, kind, envelope.Raw)
	}
	if err != nil {
		return nil, err
	}
	wrapped, err = envelope.Marshal()
	return slices.Concat([]byte(protobufMagic), wrapped), err
}

func (f *Filter) protobufList(ctx context.Context, kind string, items protowire.Number, list []byte) (shown []byte, err error) {
	for len(list) > 0 {
		number, wireType, size := protowire.ConsumeField(list)
		if size < 0 {
			return nil, protowire.ParseError(size)
		}
		field := list[:size]
		list = list[size:]
		if number != items || wireType != protowire.BytesType {
			shown = append(shown, field...)
			continue
		}
		item, _ := protowire.ConsumeBytes(field[protowire.SizeTag(number):])
		if item, err = f.protobufObject(ctx, kind, item); err != nil {
			return nil, err
		}
		shown = protowire.AppendBytes(protowire.AppendTag(shown, number, wireType), item)
	}
	return shown, nil
}

// protobufObject goes by way of JSON. A confined object loses the fields that are newer than this build.
func (f *Filter) protobufObject(ctx context.Context, kind string, encoded []byte) ([]byte, error) {
	var decoded message
	switch kind {
	case EndpointSlices.name():
		decoded = &discoveryv1.EndpointSlice{}
	case Endpoints.name():
		decoded = &corev1.Endpoints{} //nolint:staticcheck // clusters still serve them
	case "PartialObjectMetadata":
		decoded = &metav1.PartialObjectMetadata{}
	default:
		return nil, unreadable("protobuf of " + kind)
	}
	if err := decoded.Unmarshal(encoded); err != nil {
		return nil, err
	}
	text, err := json.Marshal(decoded)
	if err != nil {
		return nil, err
	}
	shown, confined, err := f.show(ctx, text)
	if !confined || err != nil {
		return encoded, err
	}
	decoded.Reset()
	if err := json.Unmarshal(shown, decoded); err != nil {
		return nil, err
	}
	return decoded.Marshal()
}
