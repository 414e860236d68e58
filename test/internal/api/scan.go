package api

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
)

// Accept headers for the forms other than plain JSON.
const (
	AsYAML         = "application/yaml"
	AsProtobuf     = "application/vnd.kubernetes.protobuf"
	AsTable        = "application/json;as=Table;g=meta.k8s.io;v=v1"
	AsMetadata     = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
	AsMetadataList = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
)

// StreamingList is the query of a watch that begins with every object.
const StreamingList = "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"

const initialEventsEnd = "k8s.io/initial-events-end"

// Tally is what is kept of an answer that is too large to keep.
type Tally struct {
	Bytes int64
	// Marks is how often a text was in it.
	Marks int
}

// Scan reads a list to its end, or a streaming list to the end of its objects, and counts a text in it.
func (c Client) Scan(ctx context.Context, uri, mark string) (Tally, error) {
	response, err := c.Open(ctx, http.MethodGet, uri, "")
	if err != nil {
		return Tally{}, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		body, _ := io.ReadAll(response.Body) // the code says enough without it
		return Tally{}, Answer{Code: response.StatusCode, Body: body}.Err()
	}
	return scan(response.Body, []byte(mark))
}

func scan(body io.Reader, mark []byte) (Tally, error) {
	// The buffer begins with the end of the last read, as a text may lie across two.
	overlap := max(len(mark), len(initialEventsEnd))
	buffer := make([]byte, overlap+256<<10)
	var tally Tally
	for {
		n, err := body.Read(buffer[overlap:])
		window := buffer[:overlap+n]
		tally.Bytes += int64(n)
		tally.Marks += bytes.Count(window[overlap-len(mark)+1:], mark)
		if errors.Is(err, io.EOF) || bytes.Contains(window, []byte(initialEventsEnd)) {
			return tally, nil
		}
		if err != nil {
			return tally, err
		}
		copy(buffer, window[n:])
	}
}
