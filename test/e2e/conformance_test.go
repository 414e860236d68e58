package e2e

import (
	"bytes"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	asJSON     = runtime.ContentTypeJSON
	asYAML     = runtime.ContentTypeYAML
	asProtobuf = runtime.ContentTypeProtobuf
	asTable    = asJSON + ";as=Table;g=meta.k8s.io;v=v1"
	partial    = ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
	partials   = ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
	aggregated = ";g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
)

// offline is what a read must give with the link cut. Each but the first is a row of docs/compatibility.md.
type offline int

const (
	same offline = iota
	// sameCode allows other words in a Status.
	sameCode
	unavailable
	// mainColumns is a table that another test looks at.
	mainColumns
)

type readCase struct {
	uri, accept string
	offline     offline
}

// fixture fills a namespace with objects that differ in each selectable field.
func fixture(s *site.Site) (crd site.CRD, first uint64) {
	crd = s.CRD("mice")
	first = s.ConfigMap("a", `"tier":"web"`, `"n":"1"`).Version()
	s.ConfigMap("a-b", `"tier":"db"`, `"n":"7"`)
	s.ConfigMap("a.b", `"tier":"web"`, `"canary":""`)
	s.Create(s.Path("configmaps"), `{"metadata":{"name":"z"},"data":{"text":"Grüße <&>\u2028"},"binaryData":{"b":"AP8="}}`)
	s.Create(crd.Path, "%s", crd.Object("grey", `"color":"grey","legs":4,"tame":true,"big":9007199254740993`))
	s.Create(crd.Path, "%s", crd.Object("plain", ""))
	s.Create(crd.Path, "%s", crd.Object("white", `"color":"white","legs":3,"tame":false`))
	const template = `"template":{"metadata":{"labels":{"a":"b"}},"spec":{"containers":[{"name":"c","image":"i"}]}}`
	s.Create(s.Path("pods"), `{"metadata":{"name":"idle"},"spec":{"containers":[{"name":"c","image":"i"}]}}`)
	s.Create(s.Path("pods"), `{"metadata":{"name":"busy"},"spec":{"nodeName":"n1","hostNetwork":true,"restartPolicy":"Never","schedulerName":"mine",
		"serviceAccountName":"sa","containers":[{"name":"c","image":"i","resources":{"limits":{"cpu":"1500m"}}},{"name":"d","image":"j"}]}}`)
	s.Patch(s.Path("pods/busy/status"), `{"status":{"phase":"Running","podIP":"10.0.0.1","podIPs":[{"ip":"10.0.0.1"}],"containerStatuses":[
		{"name":"c","ready":true,"state":{"running":{}}},{"name":"d","restartCount":3,"state":{"waiting":{"reason":"CrashLoopBackOff"}}}]}}`)
	s.Patch(s.Path("pods/idle/status"), `{"status":{"nominatedNodeName":"n2"}}`)
	s.Create("/api/v1/nodes", `{"metadata":{"name":"n1","labels":{"node-role.kubernetes.io/edge":""}},"spec":{"unschedulable":true},
		"status":{"conditions":[{"type":"Ready","status":"True"}],"nodeInfo":{"kubeletVersion":"v1.34.0"}}}`)
	s.Create("/api/v1/nodes", `{"metadata":{"name":"n2"}}`)
	s.Create(s.Path("services"), `{"metadata":{"name":"headless"},"spec":{"clusterIP":"None"}}`)
	s.Create(s.Path("services"), `{"metadata":{"name":"public"},"spec":{"type":"LoadBalancer","selector":{"a":"b"},"ports":[{"port":80}]}}`)
	s.Create(s.Path("secrets"), `{"metadata":{"name":"opaque"},"stringData":{"a":"b"}}`)
	s.Create(s.Path("secrets"), `{"metadata":{"name":"typed"},"type":"example.com/kind"}`)
	s.Create(s.Path("events"), `{"metadata":{"name":"old"},"reason":"Old","type":"Warning","source":{"component":"kubelet"},
		"involvedObject":{"kind":"Pod","namespace":%q,"name":"busy","uid":"u1","apiVersion":"v1","resourceVersion":"5","fieldPath":"spec"}}`, s.Namespace)
	s.Create(s.Path("events"), `{"metadata":{"name":"new"},"reason":"New","type":"Normal","reportingComponent":"robot","involvedObject":{"namespace":%q}}`, s.Namespace)
	s.Create(s.Path("replicationcontrollers"), `{"metadata":{"name":"rc"},"spec":{%s}}`, template)
	for _, resource := range []string{"replicasets", "deployments"} {
		s.Create(apps(s, resource), `{"metadata":{"name":"none"},"spec":{"selector":{"matchLabels":{"a":"b"}},%s}}`, template)
		s.Create(apps(s, resource), `{"metadata":{"name":"two"},"spec":{"replicas":2,"selector":{"matchLabels":{"a":"b"}},%s}}`, template)
		s.Patch(apps(s, resource+"/two/status"), `{"status":{"replicas":2,"readyReplicas":1}}`)
	}
	jobs := "/apis/batch/v1/namespaces/" + s.Namespace + "/jobs"
	for _, name := range []string{"done", "waiting"} {
		s.Create(jobs, `{"metadata":{"name":%q},"spec":{"template":{"spec":{"restartPolicy":"Never","containers":[{"name":"c","image":"i"}]}}}}`, name)
	}
	s.Patch(jobs+"/done/status", `{"status":{"succeeded":1}}`)
	s.Create("/apis/resource.k8s.io/v1/resourceslices", `{"metadata":{"name":"slice"},"spec":{"nodeName":"n1","driver":"d.example.com","pool":{"name":"p","generation":1,"resourceSliceCount":1}}}`)
	return crd, first
}

func apps(s *site.Site, resource string) string {
	return "/apis/apps/v1/namespaces/" + s.Namespace + "/" + resource
}

// fieldCases selects on each field that the relay knows, with a value that some objects have and some have not.
func fieldCases(s *site.Site, crd site.CRD) (cases []readCase) {
	inGroup := func(group, resource string) string {
		return "/apis/" + group + "/v1/namespaces/" + s.Namespace + "/" + resource
	}
	reference := func(prefix string) string {
		return strings.ReplaceAll("@kind=Pod @name=busy @uid=u1 @apiVersion=v1 @resourceVersion=5 @fieldPath=spec @namespace="+s.Namespace, "@", prefix+".")
	}
	for collection, terms := range map[string]string{
		s.Path("pods"): "spec.nodeName=n1 spec.nodeName= spec.nodeName!= spec.host=n1 spec.restartPolicy=Never spec.schedulerName=mine spec.serviceAccountName=sa " +
			"spec.hostNetwork=true spec.hostNetwork=false status.phase!=Running status.podIP=10.0.0.1 status.podIPs=10.0.0.1 status.podIPs= status.nominatedNodeName=n2 " +
			"spec.nodeName=n1,status.phase=Pending",
		"/api/v1/nodes":                    "spec.unschedulable=true spec.unschedulable=false metadata.name=n1",
		"/api/v1/namespaces":               "status.phase=Active status.phase=Terminating",
		"/api/v1/configmaps":               "metadata.namespace=" + s.Namespace + " metadata.name=a",
		s.Path("services"):                 "spec.clusterIP=None spec.type=LoadBalancer",
		s.Path("secrets"):                  "type=Opaque type!=Opaque",
		s.Path("events"):                   reference("involvedObject") + " reason=Old reportingComponent=robot source=kubelet source=robot type=Normal",
		s.Path("replicationcontrollers"):   "status.replicas=0",
		apps(s, "replicasets"):             "status.replicas=0 status.replicas=2",
		inGroup("batch", "jobs"):           "status.successful=0 status.successful=1",
		inGroup("events.k8s.io", "events"): reference("regarding") + " reason=Old reportingController=robot type=Normal",
		"/apis/certificates.k8s.io/v1/certificatesigningrequests": "spec.signerName=kubernetes.io/kubelet-serving spec.signerName=other",
		"/apis/resource.k8s.io/v1/resourceslices":                 "spec.nodeName=n1 spec.driver=d.example.com spec.driver=other spec.pool.name=p",
		crd.Path: "spec.color=grey spec.color= spec.tame=true spec.tame=false spec.tame= spec.legs=3 metadata.name!=grey",
	} {
		cases = append(cases, readCase{uri: collection})
		for term := range strings.FieldsSeq(terms) {
			uri := collection + "?fieldSelector=" + url.QueryEscape(term)
			expect := same
			// Which fields there are depends on the cluster's release, and only the apiserver can refuse one.
			if s.Cluster.Get(s.T.Context(), uri).Code == http.StatusBadRequest {
				expect = unavailable
			}
			cases = append(cases, readCase{uri: uri, offline: expect}, readCase{uri: uri + "&watch=true&timeoutSeconds=1", offline: expect})
		}
	}
	return cases
}

func readCases(s *site.Site, crd site.CRD, first, now uint64) []readCase {
	maps := s.Path("configmaps")
	cases := fieldCases(s, crd)
	add := func(expect offline, accept string, uris ...string) {
		for _, uri := range uris {
			cases = append(cases, readCase{uri, accept, expect})
		}
	}
	queries := func(uri string, all ...string) []string {
		for i := range all {
			all[i] = api.Query(uri, "%s", all[i])
		}
		return all
	}
	at := func(format string, version uint64) string { return fmt.Sprintf(format, version) }
	watch := maps + "?watch=true&timeoutSeconds=1"
	const streaming = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan"

	for _, accept := range []string{"", asJSON, asYAML, asProtobuf, "*/*", "text/html,application/*;q=0.5", asProtobuf + "," + asJSON} {
		add(same, accept, maps, maps+"/z", maps+"/absent", s.Path("pods"), s.Path("pods/busy"), "/api/v1/nodes/n1", crd.Path, crd.Path+"/grey", s.Path("limitranges"))
	}
	for _, accept := range []string{asJSON, asProtobuf, asYAML} {
		add(same, accept+partials, maps, crd.Path, s.Path("limitranges"))
		add(same, accept+partial, maps+"/a", crd.Path+"/grey", watch, crd.Path+"?watch=true&timeoutSeconds=1")
		add(same, accept, watch, watch+"&allowWatchBookmarks=true&"+streaming, s.Path("pods?watch=true&timeoutSeconds=1&allowWatchBookmarks=true"),
			crd.Path+"?watch=true&timeoutSeconds=1&allowWatchBookmarks=true&"+streaming, maps+"?labelSelector=%21")
		add(same, accept, "/api", "/apis", "/api/v1", "/apis/apps", "/apis/apps/v1", "/apis/"+crd.Group, "/apis/"+crd.Group+"/v1", "/version")
		add(same, accept+aggregated, "/api", "/apis")
	}
	add(sameCode, asJSON+partial, maps)
	add(sameCode, asJSON+partials, maps+"/a")
	add(same, "text/plain", maps, maps+"/a", crd.Path)
	add(sameCode, "text/html", "/api", "/apis", "/api/v1", "/apis/apps/v1", "/apis/"+crd.Group+"/v1")
	add(unavailable, "", maps+"?timeout=x", maps+"/a?timeout=x")
	add(same, asJSON+";as=Table;g=meta.k8s.io;v=v9", maps)
	add(same, asProtobuf+";as=Table;g=meta.k8s.io;v=v1", maps)
	add(same, asTable, crd.Path, crd.Path+"/grey", crd.Path+"?includeObject=None", crd.Path+"?includeObject=Object", crd.Path+"?limit=1",
		crd.Path+"?watch=true&timeoutSeconds=1", maps+"?includeObject=Wrong", maps+"/absent")
	add(mainColumns, asTable, maps, s.Path("pods"), s.Path("pods/busy"), s.Path("pods?watch=true&timeoutSeconds=1"))
	add(same, "", queries(maps, "labelSelector=tier%3Dweb", "labelSelector=tier!%3Dweb", "labelSelector=canary", "labelSelector=!canary", "labelSelector=canary%3D",
		"labelSelector=tier+notin+(db,x)", "labelSelector=n>5", "labelSelector=n<5,tier", "labelSelector=", "labelSelector=a%3Db%3Dc", "fieldSelector=x", "fieldSelector=,",
		"pretty=true", "pretty=no", "unknown=1", "timeout=30s", "watch=false", "watch=0",
		"limit=1", "limit=3", "limit=4", "limit=0", "limit=-1", "limit=x", "limit=1&labelSelector=tier", "limit=1&resourceVersion=0",
		"resourceVersion=0", "resourceVersion=x", "resourceVersion=-1", at("resourceVersion=%d", first), at("resourceVersion=%d&resourceVersionMatch=NotOlderThan", first),
		at("resourceVersion=%d&resourceVersionMatch=Exact", now), at("resourceVersion=%d&limit=2", now), "resourceVersion=0&resourceVersionMatch=NotOlderThan",
		"resourceVersionMatch=Exact", "resourceVersion=0&resourceVersionMatch=Exact", "resourceVersion=5&resourceVersionMatch=Other", "sendInitialEvents=true",
		"continue=x&resourceVersion=5&resourceVersionMatch=Exact", "resourceVersion=999999999", "timeoutSeconds=x")...)
	add(sameCode, "", queries(maps, "continue=%25", "continue=e30")...)
	add(unavailable, "", queries(maps, at("resourceVersion=%d&resourceVersionMatch=Exact", first), at("resourceVersion=%d&limit=9", first), "fieldSelector=no.such%3Dfield")...)
	add(same, "", queries(maps+"/a", "resourceVersion=0", at("resourceVersion=%d", first), "resourceVersion=999999999", "resourceVersion=x", "pretty=1", "watch=true", "labelSelector=!")...)
	add(same, "", queries(watch, "resourceVersion=0", at("resourceVersion=%d", now), "resourceVersion=999999999", "resourceVersion=x", "allowWatchBookmarks=true",
		"labelSelector=tier%3Dweb", "fieldSelector=metadata.name%3Da", streaming, at(streaming+"&allowWatchBookmarks=true&resourceVersion=%d", first), "limit=1",
		"sendInitialEvents=false&resourceVersionMatch=NotOlderThan", "sendInitialEvents=true", "resourceVersionMatch=NotOlderThan", "sendInitialEvents=true&resourceVersionMatch=Exact")...)
	add(same, "", api.Query(maps, "watch=true&timeoutSeconds=5&allowWatchBookmarks=true&resourceVersion=999999999&%s", streaming),
		"/api/v1/watch/namespaces/"+s.Namespace+"/configmaps?timeoutSeconds=1", "/api/v1/watch/namespaces/"+s.Namespace+"/configmaps/a?timeoutSeconds=1",
		"/api/v1/namespaces/"+s.Namespace, "/api/v1/namespaces/absent", "/api/v1/namespaces/absent/configmaps", "/api/v1/configmaps?limit=2", maps+"/", crd.All, crd.Path+"?limit=2",
		crd.Path+"/absent", crd.Path+"?pretty=true", maps+"/a%2Cb%3Dc", "/apis/", "/api/v1/", "/version/", "/healthz", "/livez", "/readyz", "/openapi/v2", "/openapi/v3", "/openapi/v3/apis/apps/v1")
	add(same, "application/com.github.proto-openapi.spec.v2@v1.0+protobuf", "/openapi/v2")
	add(sameCode, "", "/apis/no.example.com", "/apis/apps/v9", "/api/v1/configmaps/a", "/api/v1/namespaces/"+s.Namespace+"/nodes")
	add(unavailable, "", "/api/v1/nothings", s.Path("pods/busy/status"), apps(s, "deployments/two/scale"), "/api/v1/componentstatuses/absent",
		"/apis/authorization.k8s.io/v1/subjectaccessreviews", "/api/v1/nodes?fieldSelector=metadata.namespace%3Dx", "/nothing")
	return cases
}

// askAll makes the requests at the same time, as many are watches that wait for their timeout.
func askAll(s *site.Site, c api.Client, cases []readCase) []api.Answer {
	answers := make([]api.Answer, len(cases))
	var asking errgroup.Group
	asking.SetLimit(48)
	// On a busy machine, two readers of this large document would be slow clients, and the node would forward the other schemas.
	var large sync.Mutex
	for i, read := range cases {
		asking.Go(func() error {
			if read.uri == "/openapi/v2" {
				large.Lock()
				defer large.Unlock()
			}
			answers[i] = c.With("Accept", read.accept).Get(s.T.Context(), read.uri)
			return nil
		})
	}
	s.Must(asking.Wait())
	return answers
}

// tablesAlone asks both servers for a table until they agree. On a busy machine the apiserver's may reach the node too late, which then renders its own.
func tablesAlone(s *site.Site, edge api.Client, read readCase) (want, got api.Answer) {
	s.Eventually("the apiserver's table for "+read.uri, func() error {
		want = s.Cluster.With("Accept", read.accept).Get(s.T.Context(), read.uri)
		got = edge.With("Accept", read.accept).Get(s.T.Context(), read.uri)
		return difference(got, want)
	})
	return want, got
}

func TestReadsConformOnlineAndOffline(t *testing.T) {
	s := newCluster(t)
	crd, first := fixture(s)
	edge := s.Edge(s.Cloud(), "edge")
	s.Until("the node's own certificate request", func() bool {
		return s.Get(s.Cluster, "/apis/certificates.k8s.io/v1/certificatesigningrequests").Get("items.0.status.conditions").Exists()
	})
	s.Until("the CRD's schema", func() bool { return bytes.Contains(s.Get(s.Cluster, "/openapi/v2").Body, []byte("IoTMouse")) })
	cases := readCases(s, crd, first, s.Get(edge.API, "/api/v1/configmaps").Version())
	if len(cases) < 150 {
		t.Fatalf("only %d requests", len(cases))
	}
	want, online := askAll(s, s.Cluster, cases), askAll(s, edge.API, cases)
	for i, read := range cases {
		if read.offline == mainColumns && online[i].Code == want[i].Code && difference(online[i], want[i]) != nil {
			want[i], online[i] = tablesAlone(s, edge.API, read)
		}
	}
	s.Cut(edge)
	s.Crash(edge.Process)
	for i, got := range askAll(s, edge.API, cases) {
		read := cases[i]
		if err := difference(online[i], want[i]); err != nil {
			t.Errorf("online %s as %q: %v", read.uri, read.accept, err)
			continue
		}
		if got.Header.Get("Warning") != "" && got.Header.Get("Cache-Control") != "no-store" {
			t.Errorf("a client would cache %s with its warning", read.uri)
		}
		var err error
		switch read.offline {
		case same:
			err = difference(got, want[i])
		case sameCode, mainColumns:
			err = site.Expect(got.Code == want[i].Code, "got %s, want %d", got, want[i].Code)
		case unavailable:
			err = site.Expect(got.Code == http.StatusServiceUnavailable, "got %s, want 503", got)
		}
		if err != nil {
			t.Errorf("offline %s as %q: %v", read.uri, read.accept, err)
		}
	}
	t.Logf("%d reads", len(cases))
}

func TestPagesComeFromOneSnapshotUntilItExpires(t *testing.T) {
	s, _, edge := newRelay(t)
	maps := s.Path("configmaps")
	for _, name := range strings.Fields("a b c d e") {
		s.ConfigMap(name)
	}
	next := func(page api.Answer) string {
		return api.Query(maps, "limit=2&continue=%s", page.Get("metadata.continue").Str)
	}
	first := s.ExpectNames(edge.API, maps+"?limit=2", "a b")
	s.Delete(maps + "/c")
	s.ConfigMap("bb")
	s.SetValue("d", "second")
	s.AwaitSame(edge.API, maps)
	// Either server takes the other's token.
	s.Must(difference(s.ExpectNames(edge.API, next(first), "c d"), s.Get(s.Cluster, next(first))))
	s.ExpectNames(edge.API, next(s.Get(s.Cluster, maps+"?limit=2")), "bb d")
	s.Cut(edge)
	second := s.ExpectNames(edge.API, next(first), "c d")
	if last := s.ExpectNames(edge.API, next(second), "e"); last.Version() != first.Version() || last.Get("metadata.continue").Exists() ||
		second.Get("metadata.remainingItemCount").Int() != 1 || second.Get("items.1.data.value").Str != "first" {
		t.Errorf("the pages are %s and %s", second, last)
	}
	s.Crash(edge.Process)
	s.ExpectStatus(edge.API.Get(t.Context(), next(first)), http.StatusGone, "continue parameter is too old")
}
