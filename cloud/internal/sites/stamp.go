package sites

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// stampAnnotation, on a confined object, is PLACEMENT.VERSION. The digest of the placement lets a cloud that
	// starts see what changed while none was running. The version before the stamp makes each stamp a write.
	stampAnnotation = "metarelay.io/sites"
	// stampTries bounds the writes for one stamp. Other writers may come between.
	stampTries = 5
)

var errContended = errors.New("others keep writing the object")

// stamp is an object's annotation. The zero stamp is right for an object that is not confined.
type stamp struct {
	present   bool
	placement string
}

func stampOf(metadata gjson.Result) (s stamp, over string) {
	value := metadata.Get("annotations." + gjson.Escape(stampAnnotation))
	placement, over, _ := strings.Cut(strings.Clone(value.Str), ".")
	return stamp{present: value.Exists(), placement: placement}, over
}

func (s *Split) stamp() stamp {
	if s == nil {
		return stamp{}
	}
	return stamp{present: true, placement: fmt.Sprintf("%x", s.placement.digest.Hash())}
}

// StampedFor says whether the object has the stamp that a result of Split calls for.
func (r Ref) StampedFor(s *Split) bool { return r.stamp == s.stamp() }

// Restamps says that an object has been given the stamp that it had. A replica does that if it learns of a change
// after another has stamped it, and so has shown the old sites under the new version.
func (r Ref) Restamps(before Ref) bool {
	return r.stamp == before.stamp && r.stampedOver != before.stampedOver
}

// Stamp sees to it that an object has the right stamp, and a version above after. Several replicas may do so at once.
// If the write fails, it also returns the object as it has read it.
func (t *Topology) Stamp(ctx context.Context, in *collection.Collection, key string, after uint64) (*record.Record, error) {
	ctx, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
	defer cancel()
	for range stampTries {
		object, ref, err := t.read(ctx, in, key)
		if object == nil || err != nil {
			return nil, err
		}
		wanted := t.Split(KindOf(in.GVR.GroupResource()), ref, object.JSON).stamp()
		if ref.stamp == wanted && object.Version > after {
			return nil, nil
		}
		// Taking away a stamp that is not there would be no write. So one is made, and goes in the next round.
		next := wanted
		next.present = wanted.present || !ref.stamp.present
		switch err := t.write(ctx, in, object, next); {
		case err == nil && next == wanted || apierrors.IsNotFound(err):
			return nil, nil
		case err != nil && !apierrors.IsConflict(err):
			return object, err
		}
	}
	return nil, errContended
}

// read returns an object at present, or nil, once its rule is known.
func (t *Topology) read(ctx context.Context, in *collection.Collection, key string) (object *record.Record, ref Ref, err error) {
	scope, err := scopeOf(in.Target, key)
	if err != nil {
		return nil, ref, err
	}
	kind := KindOf(in.GVR.GroupResource())
	_, err = in.List(ctx, &protocol.Resource{Kind: kind.name()}, collection.Listing{Within: scope}, func(r *record.Record) error {
		object = r
		return nil
	})
	if object == nil || err != nil {
		return nil, ref, err
	}
	ref = kind.RefOf(object.JSON)
	return object, ref, t.Await(ctx, ref)
}

func (t *Topology) write(ctx context.Context, in *collection.Collection, object *record.Record, next stamp) error {
	value := "null"
	if next.present {
		value = fmt.Sprintf(`"%s.%d"`, next.placement, object.Version)
	}
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":"%d","annotations":{%q:%s}}}`, object.Version, stampAnnotation, value)
	_, err := t.cluster.Dynamic.Resource(in.GVR).Namespace(object.Namespace).Patch(ctx, object.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// Confined says whether an object exists and is confined at present.
func (t *Topology) Confined(ctx context.Context, in collection.Target, name string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	object, ref, err := t.read(ctx, collection.New(t.cluster, t.limits, in), record.Key(in.Namespace, name))
	return object != nil && t.ruleFor(ref).confines, err
}
