package differential

import (
	"fmt"
	"math/rand/v2"
	"net/url"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/fields"
)

const get, list, watch = "get", "list", "watch"

// form is the shape in which a request wants its objects.
type form string

const (
	whole    form = ""
	table    form = "Table"
	metadata form = "PartialObjectMetadata"
)

// request is one read.
type request struct {
	resource resource
	verb     string
	// namespace and name are those in the path.
	namespace, name string
	fields, labels  string
	form            form
	// legacy puts a watch under /watch/.
	legacy bool
	// seconds is how long a plain watch lasts, as nothing marks the end of its initial events.
	// A watch without it is a streaming list, which does mark it.
	seconds int
}

func (r request) String() string {
	if r.form == whole {
		return r.uri()
	}
	return fmt.Sprintf("%s as %s", r.uri(), r.form)
}

func (r request) uri() string {
	path := r.resource.root()
	if r.legacy {
		path += "/watch"
	}
	if r.namespace != "" {
		path += "/namespaces/" + r.namespace
	}
	path += "/" + r.resource.plural
	if r.name != "" {
		path += "/" + url.PathEscape(r.name)
	}
	return strings.TrimSuffix(path+"?"+r.query().Encode(), "?")
}

func (r request) query() url.Values {
	query := url.Values{}
	if r.fields != "" {
		query.Set("fieldSelector", r.fields)
	}
	if r.labels != "" {
		query.Set("labelSelector", r.labels)
	}
	if r.verb != watch {
		return query
	}
	if r.seconds != 0 {
		query.Set("timeoutSeconds", strconv.Itoa(r.seconds))
	} else {
		query.Set("sendInitialEvents", "true")
		query.Set("allowWatchBookmarks", "true")
		query.Set("resourceVersionMatch", "NotOlderThan")
		query.Set("resourceVersion", "0")
	}
	if !r.legacy || r.seconds == 0 {
		query.Set("watch", "true")
	}
	return query
}

func (r request) accept() string {
	as := string(r.form)
	switch {
	case r.form == whole:
		return "application/json"
	case r.form == metadata && r.verb == list:
		as += "List"
	}
	return "application/json;g=meta.k8s.io;v=v1;as=" + as
}

func randomRequest(random *rand.Rand, resources []resource) request {
	r := request{
		resource: oneOf(random, resources...),
		verb:     oneOf(random, get, get, list, list, watch),
		form:     oneOf(random, whole, whole, whole, table, metadata),
	}
	if r.verb == watch {
		r.legacy = chance(random, 35)
	}
	if r.verb == watch && chance(random, 15) {
		r.seconds = 1
	}
	named := r.verb == get || r.legacy && chance(random, 50)
	if r.resource.namespaced && (named || chance(random, 65)) {
		r.namespace = randomNamespace(random)
	}
	if named {
		r.name = randomName(random, r.resource)
	} else {
		r.fields = randomFields(random, r.resource)
	}
	if r.verb != get && chance(random, 30) {
		r.labels = oneOf(random, "tier=web", "tier", "!canary", "tier in (web,db),canary!=yes", "tier=none")
	}
	return r
}

func randomNamespace(random *rand.Rand) string {
	if chance(random, 5) {
		return "absent"
	}
	return oneOf(random, namespaces...)
}

func randomName(random *rand.Rand, r resource) string {
	if chance(random, 10) {
		return oneOf(random, "absent", "A", "a*")
	}
	return oneOf(random, r.names...)
}

func randomFields(random *rand.Rand, r resource) string {
	var terms []string
	if chance(random, 45) {
		terms = append(terms, randomTerm(random, "metadata.name", randomName(random, r)))
	}
	if r.namespaced && chance(random, 25) {
		terms = append(terms, randomTerm(random, "metadata.namespace", randomNamespace(random)))
	}
	return strings.Join(terms, ",")
}

func randomTerm(random *rand.Rand, field, value string) string {
	if chance(random, 4) {
		value = ""
	}
	return field + oneOf(random, "=", "=", "=", "==", "!=") + fields.EscapeValue(value)
}
