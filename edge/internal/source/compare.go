package source

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strconv"

	"github.com/metarelay/metarelay/internal/jsonlist"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// maxMetadata is above what the apiserver allows of annotations, and what managedFields come to.
const maxMetadata = 2 << 20

// comparison is of a view's objects with the apiserver's, by their keys and versions.
type comparison struct {
	// same is false too if the apiserver has refused the question.
	same bool
	// version is that of the apiserver's list.
	version uint64
}

func digestOf(key string, version uint64) protocol.Digest {
	return protocol.DigestOf(fmt.Appendf(nil, "%s %d", key, version))
}

func summarize(objects *Objects) (sum protocol.Digest) {
	for item, err := range objects.All {
		if err == nil {
			sum = sum.Plus(digestOf(item.Identify()))
		}
	}
	return sum
}

// compare asks for the metadata of what a view would answer. It fails if the apiserver gives no answer.
func (u *Upstream) compare(ctx context.Context, read *Read, own *Objects) (found comparison, err error) {
	guarded, done := u.uplink.Guard(ctx, 0)
	defer done()
	response, err := u.begin(guarded, metadataRequest(read, own))
	if errors.Is(err, errTrouble) {
		return found, nil
	}
	if err != nil {
		return found, err
	}
	defer response.Close()
	switch {
	case response.Status != http.StatusOK:
		return comparison{same: own.Single && own.Count == 0 && response.Status == http.StatusNotFound}, nil
	case own.Single:
		object, err := io.ReadAll(io.LimitReader(response.Body, maxMetadata))
		return comparison{same: digestOf(record.Identify(object)) == summarize(own)}, err
	}
	var sum protocol.Digest
	meta, err := jsonlist.Read(response.Body, maxMetadata, func(item json.RawMessage) error {
		sum = sum.Plus(digestOf(record.Identify(item)))
		return nil
	})
	found.version, _ = record.ParseVersion(meta.ResourceVersion) // no watch goes on from 0
	found.same = sum == summarize(own) && (meta.Continue == "") == (own.Next == "")
	return found, err
}

// metadataRequest gives a list a limit, without which an apiserver whose cache is broken refuses it.
func metadataRequest(read *Read, own *Objects) *Request {
	limit := own.Count
	if own.Next == "" {
		limit++
	}
	request := ownRequest(read, url.Values{"limit": {strconv.Itoa(limit)}})
	request.Header["Accept"] = []string{jsonlist.MetadataList}
	if own.Single {
		request.Header["Accept"] = []string{jsonlist.Metadata}
		request.URI = (&url.URL{Path: path.Join(read.Scope.Path(), read.Scope.Exact(selector.NameField))}).RequestURI()
	}
	return request
}
