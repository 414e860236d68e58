package apiserver

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// continuation is the real apiserver's, which a node reads and writes too.
type continuation struct {
	APIVersion string `json:"v"`
	Version    uint64 `json:"rv"`
	// Start is a key, without the namespace if the list is of one.
	Start string `json:"start"`
}

// number returns 0 for a parameter that is missing.
func (c *call) number(parameter string) uint64 {
	n, _ := strconv.ParseUint(c.r.URL.Query().Get(parameter), 10, 64)
	return n
}

func (c *call) serveGet() error {
	o, err := c.get(c.resource, c.Namespace, c.Name)
	if err == nil {
		c.respond(http.StatusOK, c.renderObject(o))
	}
	return err
}

// listFrom returns the version to list at, or 0 for the latest, and the first key.
func (c *call) listFrom() (from continuation, err error) {
	query, version := c.r.URL.Query(), c.number("resourceVersion")
	if token := query.Get("continue"); token != "" {
		text, _ := base64.RawURLEncoding.DecodeString(token) // what is left is no JSON
		err = json.Unmarshal(text, &from)
		return from, err
	}
	if latest := c.since(c.resource, version).latest; version > latest {
		return from, apierrors.NewTimeoutError(fmt.Sprintf("Too large resource version: %d, current: %d", version, latest), 1)
	}
	if match := query.Get("resourceVersionMatch"); match == string(metav1.ResourceVersionMatchExact) || match == "" && c.number("limit") > 0 {
		from.Version = version
	}
	return from, nil
}

func (c *call) serveList() error {
	selected, err := c.selection()
	if err != nil {
		return err
	}
	from, err := c.listFrom()
	if err != nil {
		return err
	}
	objects, version, err := c.list(c.resource, from.Version)
	if err != nil {
		return err
	}
	key := func(o *object) string { return strings.TrimPrefix(o.key(), c.Namespace+"/") }
	objects = slices.DeleteFunc(objects, func(o *object) bool { return !selected.has(o) || key(o) < from.Start })
	meta := metav1.ListMeta{ResourceVersion: strconv.FormatUint(version, 10)}
	if limit := int(c.number("limit")); limit > 0 && len(objects) > limit {
		meta.Continue = base64.RawURLEncoding.EncodeToString(encode(continuation{"meta.k8s.io/v1", version, key(objects[limit-1]) + "\x00"}))
		if selected.labels.Empty() && selected.fields.Empty() {
			meta.RemainingItemCount = new(int64(len(objects) - limit))
		}
		objects = objects[:limit]
	}
	c.respond(http.StatusOK, c.renderList(objects, meta))
	return nil
}
