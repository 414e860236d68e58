package controlplane

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
)

// etcdClient makes the two calls of etcd's API that tests need. Kine has no JSON gateway,
// and etcd's own client would put gRPC among the product's dependencies.
type etcdClient struct {
	address   string
	transport *http.Transport
}

// framePrefix is the length of what precedes each gRPC message: a flag, and the message's length.
const framePrefix = 5

func newEtcdClient(address string) etcdClient {
	return etcdClient{address, &http.Transport{Protocols: plainHTTP2()}}
}

func plainHTTP2() *http.Protocols {
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	return &protocols
}

func (c etcdClient) url() string { return "http://" + c.address }

func (c etcdClient) revision(ctx context.Context) (uint64, error) {
	const keyField, headerField, revisionField = 1, 1, 3
	request := protowire.AppendString(protowire.AppendTag(nil, keyField, protowire.BytesType), "/registry/health")
	response, err := c.call(ctx, "Range", request)
	if err != nil {
		return 0, err
	}
	header, _ := protowire.ConsumeBytes(field(response, headerField))
	revision, length := protowire.ConsumeVarint(field(header, revisionField))
	return revision, protowire.ParseError(length)
}

func (c etcdClient) compact(ctx context.Context) error {
	const revisionField, physicalField = 1, 2
	revision, err := c.revision(ctx)
	if err != nil {
		return err
	}
	request := protowire.AppendVarint(protowire.AppendTag(nil, revisionField, protowire.VarintType), revision)
	request = protowire.AppendVarint(protowire.AppendTag(request, physicalField, protowire.VarintType), protowire.EncodeBool(true))
	if _, err := c.call(ctx, "Compact", request); err != nil && !strings.Contains(err.Error(), "has been compacted") {
		return err
	}
	return nil
}

func (c etcdClient) call(ctx context.Context, method string, message []byte) ([]byte, error) {
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url()+"/etcdserverpb.KV/"+method, bytes.NewReader(frame))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/grpc")
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return nil, err
	}
	if response.Trailer.Get("Grpc-Status") != "0" || len(body) < framePrefix {
		return nil, fmt.Errorf("%s: %s", method, cmp.Or(response.Trailer.Get("Grpc-Message"), response.Header.Get("Grpc-Message"), response.Status))
	}
	return body[framePrefix:], nil
}

// field returns a message from the value of one field on, or nil if it lacks the field.
func field(message []byte, want protowire.Number) []byte {
	for {
		number, _, length := protowire.ConsumeField(message)
		if length < 0 {
			return nil
		}
		if number == want {
			return message[protowire.SizeTag(number):]
		}
		message = message[length:]
	}
}
