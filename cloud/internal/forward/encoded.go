package forward

import (
	"bytes"
	"fmt"
	"io"
	"net/http"

	"github.com/klauspost/compress/gzip"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// settleEncoded is settle for an answer that may be compressed. The body that it returns is still so.
func (f *Forwarder) settleEncoded(s *exchange.Stream, info *request.RequestInfo, response *http.Response) ([]protocol.Written, io.Reader, error) {
	if response.Header.Get("Content-Encoding") != "gzip" {
		return f.settle(s, info, response)
	}
	packed, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	if err != nil {
		return nil, nil, fmt.Errorf("the apiserver's answer broke off: %w", err)
	}
	plain := *response
	plain.Body = io.NopCloser(bytes.NewReader(unpackStart(packed)))
	written, _, err := f.settle(s, info, &plain)
	return written, io.MultiReader(bytes.NewReader(packed), response.Body), err
}

// unpackStart returns as much as settle reads, or as can be unpacked. A write can be settled without any of its answer.
func unpackStart(packed []byte) []byte {
	unpacked, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil
	}
	start, _ := io.ReadAll(io.LimitReader(unpacked, maxAnswer))
	return start
}
