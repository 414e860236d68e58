package discovery

import (
	"context"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/issuer"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const plain = "application/json"

// getter reads one document.
type getter func(ctx context.Context, path, contentType string) (protocol.Document, error)

// fetcher reads the root documents, and gathers those that they lead to.
type fetcher struct {
	ready    func(context.Context) error
	get      getter
	throttle cluster.Throttle
	leaves   *leaves
	readers  *readers
}

func newFetcher(c *cluster.Cluster) *fetcher {
	get := func(ctx context.Context, path, contentType string) (protocol.Document, error) {
		body, _, err := c.Read(ctx, cluster.Call{Path: path, Accept: contentType + ",*/*"}, protocol.MaxObject)
		return protocol.Document{Path: path, ContentType: contentType, Body: body}, err
	}
	return assembleFetcher(c.Ready, get, newReaders((&reviewer{cluster: c}).allows))
}

func assembleFetcher(ready func(context.Context) error, get getter, r *readers) *fetcher {
	f := &fetcher{ready: ready, get: get, readers: r}
	f.leaves = &leaves{get: get, mayRead: f.mayRead}
	return f
}

// mayRead fails while the apiserver wants fewer requests, and while it starts, as it then lists only some of its resources.
func (f *fetcher) mayRead(ctx context.Context) error {
	if _, err := f.throttle.Left(); err != nil {
		return err
	}
	return f.ready(ctx)
}

// fetch returns every document by its hash.
func (f *fetcher) fetch(ctx context.Context) (map[uint64]protocol.Document, error) {
	if err := f.mayRead(ctx); err != nil {
		return nil, err
	}
	all, err := f.roots(ctx)
	if err == nil {
		err = f.leaves.follow(ctx, listingsIn(all))
	}
	if err != nil {
		f.throttle.Note(err)
		return nil, err
	}
	all = append(all, f.leaves.documents()...)
	all = append(all, f.readers.current(ctx).Document())
	byHash := map[uint64]protocol.Document{}
	for _, d := range all {
		byHash[d.Hash()] = d
	}
	return byHash, ctx.Err()
}

func (f *fetcher) roots(ctx context.Context) (roots []protocol.Document, err error) {
	for _, root := range []protocol.Document{
		{Path: "/version", ContentType: plain},
		{Path: "/api", ContentType: plain}, {Path: "/api", ContentType: protocol.AggregatedDiscovery},
		{Path: "/apis", ContentType: plain}, {Path: "/apis", ContentType: protocol.AggregatedDiscovery},
	} {
		d, err := f.get(ctx, root.Path, root.ContentType)
		if err != nil {
			return nil, err
		}
		if d.ContentType == plain || gjson.GetBytes(d.Body, "kind").Str == "APIGroupDiscoveryList" {
			roots = append(roots, d)
		}
	}
	return roots, nil
}

// listing is what the root documents say of another document.
type listing struct {
	// summary changes when the document does.
	summary string
	// unheard marks a version that the apiserver has no fresh word from, as when its own server is dead.
	unheard bool
	// untold marks a document of whose changes nothing tells.
	untold bool
}

// listingsIn returns them by path.
func listingsIn(roots []protocol.Document) map[string]listing {
	var groups []gjson.Result
	aggregated := map[string]gjson.Result{}
	for _, root := range roots {
		parsed := gjson.ParseBytes(root.Body)
		groups = append(groups, parsed.Get("groups").Array()...)
		for _, group := range parsed.Get("items").Array() {
			for _, version := range group.Get("versions").Array() {
				aggregated[pathOf(group.Get("metadata.name").Str, version.Get("version").Str)] = version
			}
		}
	}
	listings := map[string]listing{
		"/api/v1":         {summary: aggregated["/api/v1"].Raw},
		protocol.KeysPath: {untold: true}, issuer.ConfigurationPath: {untold: true},
	}
	for _, group := range groups {
		name := group.Get("name").Str
		listings["/apis/"+name] = listing{summary: group.Raw}
		for _, version := range group.Get("versions.#.version").Array() {
			path := pathOf(name, version.Str)
			entry := aggregated[path]
			listings[path] = listing{summary: entry.Raw, unheard: len(aggregated) > 0 && (!entry.Exists() || entry.Get("freshness").Str == "Stale")}
		}
	}
	return listings
}

func pathOf(group, version string) string {
	if group == "" {
		return "/api/" + version
	}
	return "/apis/" + group + "/" + version
}
