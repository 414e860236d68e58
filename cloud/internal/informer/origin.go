package informer

import (
	"context"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// describeEvery spaces the checks of everything while watches run their full time.
	describeEvery = 5 * time.Minute
	// schemaEvery is under usualWatch, so a custom resource's schema is looked at with each of those. schemaWait is how long that may hold events up.
	schemaEvery, schemaWait = 6 * time.Second, time.Second
)

// doubt is what may have changed since the last watch.
type doubt int

const (
	nothing doubt = iota
	// history may have been replaced by a restore.
	history
	everything
)

// origin is what a history began with. It ends when any of that changes.
type origin struct {
	resource *protocol.Resource
	schema   string

	describedAt, schemaAt time.Time
	doubted               doubt
}

func originOf(ctx context.Context, c *collection.Collection) (o origin, err error) {
	if o.resource, err = c.Describe(ctx); err != nil {
		return o, err
	}
	o.describedAt, o.schemaAt = time.Now(), time.Now()
	o.schema, err = c.Schema(ctx, o.resource)
	return o, err
}

func (o *origin) doubt(what doubt) { o.doubted = max(o.doubted, what) }

// verify checks that a watch from a version continues the history.
func (o *origin) verify(ctx context.Context, c *collection.Collection, version uint64) error {
	if time.Since(o.describedAt) > describeEvery {
		o.doubt(everything)
	}
	if o.doubted == everything {
		now, err := originOf(ctx, c)
		if err != nil {
			return err
		}
		if now.resource.Sum() != o.resource.Sum() || !o.takeSchema(now.schema) {
			return errRedefined
		}
		o.describedAt, o.doubted = now.describedAt, history
	}
	if o.doubted == history {
		current, err := c.Current(ctx, nil)
		if err != nil {
			return err
		}
		if current < version {
			return interrupted("the cluster was restored")
		}
		o.doubted = nothing
	}
	return o.verifySchema(ctx, c)
}

var errRedefined = interrupted("the resource's definition changed")

// verifySchema is needed because the apiserver closes a changed CRD's watches only after some seconds, when the next one may have begun.
func (o *origin) verifySchema(ctx context.Context, c *collection.Collection) error {
	if !o.resource.Custom || time.Since(o.schemaAt) < schemaEvery {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, schemaWait)
	defer cancel()
	// A look that fails is made up for by the next.
	if schema, err := c.Schema(ctx, o.resource); err == nil && !o.takeSchema(schema) {
		return errRedefined
	}
	return nil
}

// takeSchema says whether the schema is the same, as far as both are known.
func (o *origin) takeSchema(schema string) (same bool) {
	same = o.schema == "" || schema == "" || schema == o.schema
	if schema != "" {
		o.schema = schema
	}
	o.schemaAt = time.Now()
	return same
}
