// Package workload makes seeded random changes and realistic objects.
package workload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"

	"github.com/metarelay/metarelay/test/internal/api"
)

// Selectors are queries that the workload moves objects into and out of.
var Selectors = []string{
	"",
	"labelSelector=tier%3Dweb",
	"labelSelector=tier+in+(web,db),!canary",
	"labelSelector=tier!%3Ddb",
	"fieldSelector=metadata.name%3Dobject-1",
	"fieldSelector=metadata.name!%3Dobject-2&labelSelector=canary",
}

// Workload creates, updates, relabels, deletes and recreates the objects of one collection.
type Workload struct {
	Client     api.Client
	Collection string
	// APIVersion and Kind are empty for ConfigMaps.
	APIVersion, Kind string
	Objects          int
	// Padding is the most noise that an object's text gets.
	Padding int
	Random  *rand.Rand
	exists  map[string]bool
}

// Change is one write, and its answer.
type Change struct {
	Method, Name string
	api.Answer
}

// Step makes one change. A failure is part of the workload: an object may be gone, or the cluster down.
func (w *Workload) Step(ctx context.Context) Change {
	if w.exists == nil {
		w.exists = map[string]bool{}
	}
	name := fmt.Sprint("object-", w.Random.IntN(w.Objects))
	method, uri, body := http.MethodPatch, w.Collection+"/"+name, ""
	switch choice := w.Random.IntN(10); {
	case !w.exists[name]:
		method, uri = http.MethodPost, w.Collection
		body = fmt.Sprintf(`{"apiVersion":%q,"kind":%q,"metadata":{"name":%q,"labels":{%s}},%s}`, w.APIVersion, w.Kind, name, w.labels(false), w.content())
	case choice < 4:
		body = "{" + w.content() + "}"
	case choice < 8:
		body = fmt.Sprintf(`{"metadata":{"labels":{%s}}}`, w.labels(true))
	default:
		method = http.MethodDelete
	}
	answer := w.Client.Do(ctx, method, uri, body)
	if answer.Code != 0 && answer.Code < http.StatusInternalServerError {
		w.exists[name] = answer.Code == http.StatusConflict || answer.OK() && method != http.MethodDelete
	}
	return Change{method, name, answer}
}

func (w *Workload) labels(patch bool) string {
	labels := fmt.Sprintf(`"tier":%q`, []string{"web", "db", "cache"}[w.Random.IntN(3)])
	if w.Random.IntN(3) == 0 {
		return labels + `,"canary":"yes"`
	} else if patch {
		return labels + `,"canary":null`
	}
	return labels
}

func (w *Workload) content() string {
	text := fmt.Sprintf(`"Grüße, 世界 🌍 <&> \u2028 \"%d\""`, w.Random.Uint32())
	if w.Padding > 0 {
		text = `"` + Noise(w.Random, w.Random.IntN(w.Padding)) + text[1:]
	}
	if w.Kind == "Event" {
		return fmt.Sprintf(`"message":%s,"type":%q`, text, []string{"Normal", "Warning"}[w.Random.IntN(2)])
	}
	if w.Kind == "" {
		return `"data":{"text":` + text + `}`
	}
	// Beyond 2^53, a number does not survive a float.
	return fmt.Sprintf(`"spec":{"text":%s,"big":%d,"ratio":0.%d}`, text, 1<<62+w.Random.Int64N(1<<61), 1+w.Random.IntN(8))
}
