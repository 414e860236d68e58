package discovery

import (
	"context"
	"time"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	plain = "application/json"
	// A group's own documents may trail the aggregated one, so they are read again
	// after settleTime. Otherwise they are read when it changes, or after maxAge.
	settleTime = 2 * time.Second
	maxAge     = 10 * time.Minute
)

// fetcher reads the documents, and skips the groups that have not changed.
type fetcher struct {
	cluster *cluster.Cluster
	at      time.Time
	groups  map[string]group
}

type group struct {
	// summary is the group's entry in the root documents.
	summary   string
	documents []protocol.Document
	staleAt   time.Time
}

func (f *fetcher) get(ctx context.Context, path, contentType string) (protocol.Document, error) {
	body, err := cluster.ReadAll(ctx, f.cluster.Request(path, nil).SetHeader("Accept", contentType+",*/*"), protocol.MaxObject)
	return protocol.Document{Path: path, ContentType: contentType, Body: body}, err
}

// fetch returns every document by its hash.
func (f *fetcher) fetch(ctx context.Context) (map[uint64]protocol.Document, error) {
	f.at = time.Now()
	// An apiserver that is starting lists only some of its groups.
	if err := f.cluster.Ready(ctx); err != nil {
		return nil, err
	}
	documents := map[uint64]protocol.Document{}
	summaries := map[string]string{}
	paths := map[string][]string{"": {"/api/v1"}, protocol.KeysPath: {protocol.KeysPath}}
	for _, root := range []protocol.Document{
		{Path: "/version", ContentType: plain},
		{Path: "/api", ContentType: plain}, {Path: "/api", ContentType: protocol.AggregatedDiscovery},
		{Path: "/apis", ContentType: plain}, {Path: "/apis", ContentType: protocol.AggregatedDiscovery},
	} {
		d, err := f.get(ctx, root.Path, root.ContentType)
		if err != nil {
			return nil, err
		}
		parsed := gjson.ParseBytes(d.Body)
		if d.ContentType == plain || parsed.Get("kind").Str == "APIGroupDiscoveryList" {
			documents[d.Hash()] = d
		}
		for _, item := range parsed.Get("items").Array() {
			summaries[item.Get("metadata.name").Str] += item.Raw
		}
		for _, item := range parsed.Get("groups").Array() {
			name := item.Get("name").Str
			summaries[name] += item.Raw
			paths[name] = []string{"/apis/" + name}
			for _, version := range item.Get("versions.#.groupVersion").Array() {
				paths[name] = append(paths[name], "/apis/"+version.Str)
			}
		}
	}
	groups := map[string]group{}
	for name := range paths {
		g := f.groups[name]
		if g.summary != summaries[name] || f.at.After(g.staleAt) {
			g = f.fetchGroup(ctx, g, summaries[name], paths[name])
		}
		groups[name] = g
		for _, d := range g.documents {
			documents[d.Hash()] = d
		}
	}
	f.groups = groups
	return documents, ctx.Err()
}

// fetchGroup keeps the old document of a version whose server does not answer, as an aggregated one may not.
func (f *fetcher) fetchGroup(ctx context.Context, old group, summary string, paths []string) group {
	g := group{summary: summary, staleAt: f.at.Add(maxAge)}
	if summary != old.summary && f.groups != nil {
		g.staleAt = f.at.Add(settleTime)
	}
	// Nothing tells of a change of the keys, and tokens end with them.
	if paths[0] == protocol.KeysPath {
		g.staleAt = f.at.Add(settleTime)
	}
	for _, path := range paths {
		limited, cancel := context.WithTimeout(ctx, settleTime)
		d, err := f.get(limited, path, plain)
		cancel()
		if err == nil {
			g.documents = append(g.documents, d)
			continue
		}
		g.staleAt = f.at.Add(6 * pollEvery)
		for _, d := range old.documents {
			if d.Path == path {
				g.documents = append(g.documents, d)
			}
		}
	}
	return g
}
