package collection

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/jsonlist"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// PageBytes is what a page should hold, since an apiserver may have all of it in memory. The cloud holds one object at a time.
	PageBytes = 16 << 20
	// The first page has firstPage objects, and the later ones as many as their size allows, within these bounds.
	firstPage, smallestPage, largestPage = 100, 10, 5000
	// A page is given up after pageTimeout, which is the apiserver's own.
	pageTimeout = time.Minute
)

// Listing says what to list. Its zero value is the present state of everything.
type Listing struct {
	Within *selector.Selector
	// NotOlderThan, if not 0, takes any state from that version on, and in one piece. The apiserver has that in its cache.
	NotOlderThan uint64
}

// List passes each object of one state to visit, and returns that state's version.
func (c *Collection) List(ctx context.Context, resource *protocol.Resource, listing Listing, visit func(*record.Record) error) (uint64, error) {
	// A built-in kind has its type in a watch and a get, but not as an item of a list.
	typed := fmt.Appendf(nil, `{"kind":%q,"apiVersion":%q,`, resource.Kind, c.GVR.GroupVersion())
	notReady := c.cluster.Ready(ctx)
	var visitErr error
	version, err := c.list(ctx, listing, c.acceptList, func(item []byte) error {
		if gjson.GetBytes(item, "kind").Exists() {
			item = slices.Clone(item)
		} else {
			item = slices.Concat(typed, item[1:])
		}
		r, err := parseObject(item)
		if err != nil {
			return err
		}
		visitErr = visit(r)
		return visitErr
	})
	if visitErr != nil {
		return 0, visitErr
	}
	return version, c.refusal(err, notReady)
}

// Versions returns the present version of each object in a scope, and that of the cluster.
func (c *Collection) Versions(ctx context.Context, scope *selector.Selector) (map[string]uint64, uint64, error) {
	versions := map[string]uint64{}
	version, err := c.list(ctx, Listing{Within: scope}, jsonlist.MetadataList, func(item []byte) error {
		key, version := record.Identify(item)
		versions[key] = version
		return nil
	})
	return versions, version, err
}

func (c *Collection) list(ctx context.Context, listing Listing, accept string, visit func(item []byte) error) (uint64, error) {
	call := cluster.Call{Path: c.path(), Query: url.Values{}, Accept: accept}
	if listing.Within != nil {
		call.Path, call.Query = listing.Within.Path(), listing.Within.Query()
	}
	if listing.NotOlderThan == 0 {
		return c.listPages(ctx, call, visit)
	}
	call.Query.Set("resourceVersion", formatVersion(listing.NotOlderThan))
	meta, err := c.page(ctx, call, visit)
	if apierrors.IsTimeout(err) {
		// This apiserver's cache is behind another's.
		call.Query.Del("resourceVersion")
		return c.listPages(ctx, call, visit)
	}
	if err != nil {
		return 0, err
	}
	return parseVersion(meta.ResourceVersion)
}

func (c *Collection) listPages(ctx context.Context, call cluster.Call, visit func(item []byte) error) (uint64, error) {
	for limit := firstPage; ; {
		call.Query.Set("limit", strconv.Itoa(limit))
		objects, bytes := 0, 0
		meta, err := c.page(ctx, call, func(item []byte) error {
			objects++
			bytes += len(item)
			return visit(item)
		})
		if err != nil {
			return 0, err
		}
		if meta.Continue == "" {
			return parseVersion(meta.ResourceVersion)
		}
		call.Query.Set("continue", meta.Continue)
		if objects > 0 {
			// The objects to come may be larger, so pages grow by steps.
			limit = max(min(PageBytes/(bytes/objects), 10*limit, largestPage), smallestPage)
		}
	}
}

func (c *Collection) page(ctx context.Context, call cluster.Call, visit func(item []byte) error) (metav1.ListMeta, error) {
	ctx, cancel := context.WithTimeout(ctx, pageTimeout)
	defer cancel()
	response, err := c.open(ctx, call)
	if err != nil {
		return metav1.ListMeta{}, err
	}
	defer response.Body.Close()
	return jsonlist.Read(response.Body, protocol.MaxDownstream, func(item json.RawMessage) error { return visit(item) })
}

// sample is a consistent list of at most one object.
func (c *Collection) sample(ctx context.Context) ([]byte, http.Header, error) {
	return c.read(ctx, cluster.Call{Path: c.path(), Query: url.Values{"limit": {"1"}}, Accept: c.acceptList}, protocol.MaxDownstream)
}

// Current returns the cluster's version now. Within, if not nil, keeps the question to what a confined cloud may ask.
func (c *Collection) Current(ctx context.Context, within *selector.Selector) (uint64, error) {
	call := cluster.Call{Path: c.path(), Query: url.Values{}, Accept: jsonlist.MetadataList}
	if within != nil {
		call.Path, call.Query = within.Path(), within.Query()
	}
	call.Query.Set("limit", "1")
	list, _, err := c.read(ctx, call, protocol.MaxDownstream)
	if err != nil {
		return 0, err
	}
	return parseVersion(gjson.GetBytes(list, "metadata.resourceVersion").Str)
}
