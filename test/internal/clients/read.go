package clients

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/promise"
)

// allPages is more than any list has.
const allPages = 1000

func accepting(c api.Client, kind string) api.Client {
	return c.With("Accept", "application/json;as="+kind+";g=meta.k8s.io;v=v1")
}

// forwarded goes by a header that only the apiserver sets.
func forwarded(header http.Header) bool { return header.Get("Audit-Id") != "" }

func parameters(q promise.Query) url.Values {
	values := url.Values{}
	if q.Labels != "" {
		values.Set("labelSelector", q.Labels)
	}
	if q.Fields != "" {
		values.Set("fieldSelector", q.Fields)
	}
	if q.Limit > 0 {
		values.Set("limit", strconv.Itoa(q.Limit))
	}
	return values
}

// readAgainAndAgain makes one of some reads after each pause.
func (r *Recorder) readAgainAndAgain(ctx context.Context, n *Node, queries []promise.Query, pause time.Duration, random *rand.Rand) {
	for Rest(ctx, around(random, pause)) {
		r.read(ctx, n, pick(random, queries...), allPages)
	}
}

// read makes and records one read, of at most so many pages.
func (r *Recorder) read(ctx context.Context, n *Node, q promise.Query, pages int) promise.Read {
	start := r.Now()
	read := r.fetch(ctx, n.API, q, pages)
	read.Start = start
	return r.recordRead(read)
}

func (r *Recorder) recordRead(read promise.Read) promise.Read {
	r.Record(func(h *promise.History, now time.Duration) {
		read.End = now
		h.Reads = append(h.Reads, read)
	})
	return read
}

func (r *Recorder) fetch(ctx context.Context, c api.Client, q promise.Query, pages int) promise.Read {
	read := promise.Read{Query: q, Objects: promise.State{}}
	if q.Name != "" {
		if answer := c.Get(ctx, r.collection.Path+"/"+q.Name); count(&read, answer) {
			read.Objects[q.Name] = promise.ParseObject(string(answer.Body), q.Form)
		}
		return read
	}
	items := "items"
	switch q.Form {
	case promise.Metadata:
		c = accepting(c, "PartialObjectMetadataList")
	case promise.Table:
		c, items = accepting(c, "Table"), "rows.#.object"
	}
	for values := parameters(q); ; {
		answer := c.Get(ctx, r.collection.Path+"?"+values.Encode())
		if !count(&read, answer) {
			return read
		}
		addPage(&read, answer.Version(), answer.Get(items))
		next := answer.Get("metadata.continue").Str
		read.Unfinished = next != "" && read.Pages == pages
		if next == "" || read.Unfinished {
			return read
		}
		values.Set("continue", next)
	}
}

// count adds one request to a read, and says whether it succeeded.
func count(read *promise.Read, answer api.Answer) bool {
	if read.Pages == 0 {
		read.Forwarded, read.Warning = forwarded(answer.Header), answer.Header.Get("Warning")
	}
	read.Pages++
	read.Code = answer.Code
	read.Bytes += len(answer.Body)
	if !answer.OK() {
		read.Problem = problem(answer.Body)
	}
	return answer.OK()
}

func problem(body []byte) string {
	if message := gjson.GetBytes(body, "message"); message.Exists() {
		return fmt.Sprintf("%.200q", message.Str)
	}
	return fmt.Sprintf("%.200q", body)
}

// addPage leaves a list with no version if its pages disagree or repeat a name, so that it is not taken for whole.
func addPage(read *promise.Read, version uint64, items gjson.Result) {
	if read.Pages == 1 {
		read.Version = version
	}
	sound := version == read.Version
	for _, item := range items.Array() {
		object := promise.ParseObject(item.Raw, read.Form)
		_, repeated := read.Objects[object.Name]
		sound = sound && !repeated
		read.Objects[object.Name] = object
	}
	if !sound {
		read.Version = 0
	}
}
