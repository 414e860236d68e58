package sites

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/cloud/internal/informer"
	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/internal/record"
)

// newTopology knows one Service, n/s, with these annotations. Each node is NAME=SHOP, or a name alone.
func newTopology(annotations string, members ...string) *Topology {
	t := New(nil, reach.Limits{})
	s := newServices(nil, t.nodes, &t.changed)
	t.services[""] = s
	labels := map[string]record.Labels{}
	for _, member := range members {
		if name, shop, labelled := strings.Cut(member, "="); labelled {
			labels[name] = labelsOf(shop)
		}
	}
	t.nodes.replace(labels)
	s.put(context.Background(), service(annotations))
	return t
}

func service(annotations string) *record.Record {
	r, _ := record.Parse(fmt.Appendf(nil, `{"metadata":{"name":"s","namespace":"n","resourceVersion":"9","annotations":{%s}}}`, annotations))
	return r
}

func labelsOf(shop string) record.Labels {
	r := &record.Record{}
	r.Labels = map[string]string{"shop": shop}
	return r.PackedLabels()
}

const (
	byShop    = `"metarelay.io/topology":"shop"`
	sliceHead = `{"metadata":{"name":"s-1","namespace":"n","resourceVersion":"5","labels":{"kubernetes.io/service-name":"s"}},"endpoints":`
	sliceTail = `,"future":1}`
)

func slice(nodes ...string) []byte {
	var endpoints []string
	for _, node := range nodes {
		endpoints = append(endpoints, fmt.Sprintf(`{"nodeName":%q}`, node))
	}
	return []byte(sliceHead + "[" + strings.Join(append(endpoints, `{}`), ",") + "]" + sliceTail)
}

func show(t *testing.T, topology *Topology, kind Kind, object []byte, node string) string {
	t.Helper()
	shown, _, err := topology.Show(t.Context(), kind, object, node)
	if err != nil {
		t.Fatal(err)
	}
	return string(shown)
}

func TestNodeSeesTheEndpointsOfItsSite(t *testing.T) {
	members := []string{"a1=a", "a2=a", "a3=a", "b1=b", "c1=c", "empty1=", "empty2=", "bare1", "bare2"}
	for i := range smallSite {
		members = append(members, fmt.Sprint("b", i+2, "=b"))
	}
	object := slice("a1", "a2", "b1", "empty1", "bare1", "a1")
	for _, c := range []struct{ annotations, node, want string }{
		{byShop, "a3", `[{"nodeName":"a1"},{"nodeName":"a2"},{"nodeName":"a1"}]`},
		{byShop, "b9", `[{"nodeName":"b1"}]`},
		{byShop, "c1", `null`},
		{byShop, "empty2", `[{"nodeName":"empty1"}]`},
		{byShop, "bare1", `[{"nodeName":"bare1"}]`},
		{byShop, "bare2", `null`},
		{`"metarelay.io/topology":""`, "a2", `[{"nodeName":"a2"}]`},
		{`"metarelay.io/topology":"not a label"`, "a2", `[{"nodeName":"a2"}]`},
		{`"other":"shop"`, "c1", gjson.GetBytes(object, "endpoints").Raw},
	} {
		if got := show(t, newTopology(c.annotations, members...), EndpointSlices, object, c.node); got != sliceHead+c.want+sliceTail {
			t.Errorf("with %s, %s sees %s, want %s", c.annotations, c.node, got, c.want)
		}
	}
}

func TestKubeEdgesAnnotationConfinesToNodeGroupsUnlessOursIsThere(t *testing.T) {
	const theirs = `"apps.kubeedge.io/service-topology":`
	for annotations, want := range map[string]rule{
		theirs + `"range-nodegroup"`:           {confines: true, label: "apps.kubeedge.io/belonging-to"},
		theirs + `"range-nodegroup",` + byShop: {confines: true, label: "shop"},
		theirs + `"range-all-nodes"`:           {},
		theirs + `""`:                          {},
	} {
		if got := ruleOf([]byte(`{"metadata":{"annotations":{` + annotations + `}}}`)); got != want {
			t.Errorf("%s gives %+v, want %+v", annotations, got, want)
		}
	}
}

func TestSubsetsKeepOnlyTheSitesAddresses(t *testing.T) {
	const head, a, b = `{"metadata":{"name":"s","namespace":"n","resourceVersion":"5"}`, `{"nodeName":"a1"}`, `{"nodeName":"b1"}`
	object := head + `,"subsets":[{"addresses":[` + a + `],"notReadyAddresses":[` + b + `],"ports":[1]},{"addresses":[` + a + `,{}],"ports":[2]}]}`
	for node, want := range map[string]string{
		"a1": `,"subsets":[{"addresses":[` + a + `],"ports":[1]},{"addresses":[` + a + `],"ports":[2]}]}`,
		"b1": `,"subsets":[{"notReadyAddresses":[` + b + `],"ports":[1]}]}`,
		"c1": `}`,
	} {
		if got := show(t, newTopology(byShop, "a1=a", "b1=b"), Endpoints, []byte(object), node); got != head+want {
			t.Errorf("%s sees %s, want %s", node, got, head+want)
		}
	}
}

func TestSliceThatOutlivesItsServiceIsNotOpened(t *testing.T) {
	topology := newTopology(byShop, "a1=a", "b1=b")
	topology.services[""].remove(service(byShop))
	want := `[{"nodeName":"a1"}]`
	if got := gjson.Get(show(t, topology, EndpointSlices, slice("a1", "b1"), "a1"), "endpoints").Raw; got != want {
		t.Errorf("just after the deletion, the node sees %s", got)
	}
	clear(topology.services[""].departed)
	stamped := strings.Replace(string(slice("a1", "b1")), `"labels"`, `"annotations":{"metarelay.io/sites":"1.2"},"labels"`, 1)
	if got := gjson.Get(show(t, topology, EndpointSlices, []byte(stamped), "a1"), "endpoints").Raw; got != want {
		t.Errorf("long after the deletion, the node sees %s", got)
	}
}

func TestNothingIsShownUntilServicesAndNodesAreKnown(t *testing.T) {
	topology := New(nil, reach.Limits{})
	s := newServices(nil, topology.nodes, &topology.changed)
	topology.services[""] = s
	over, cancel := context.WithCancel(t.Context())
	cancel()
	for _, step := range []*informer.Step{{Kind: informer.Described}, {Kind: informer.Listed, Record: service(byShop)}, {Kind: informer.Synced, Version: 9}} {
		s.apply(over, step)
		if shown, _, err := topology.Show(over, EndpointSlices, slice("a1"), "a1"); !errors.Is(err, ErrUnknown) {
			t.Fatalf("after step %d, the node sees %s (%v)", step.Kind, shown, err)
		}
	}
}

// A replica that has followed every change must agree with one that has just listed, and must notice whatever a node could see.
func TestSplitIsOutdatedWheneverSomeNodeWouldSeeOtherEndpoints(t *testing.T) {
	names := []string{"n0", "n1", "n2", "n3", "n4"}
	rapid.Check(t, func(t *rapid.T) {
		object := slice(rapid.SliceOfN(rapid.SampledFrom(names), 0, 3).Draw(t, "endpoints")...)
		ref, following, shops := EndpointSlices.RefOf(object), newTopology(byShop), map[string]string{}
		texts := func(s *Split) (all []string) {
			for _, name := range names {
				all = append(all, string(s.For(s.SiteOf(name))))
			}
			return all
		}
		for range 12 {
			before := following.Split(EndpointSlices, ref, object)
			name, shop := rapid.SampledFrom(names).Draw(t, "node"), rapid.SampledFrom([]string{"a", "b", "c", "gone"}).Draw(t, "shop")
			labels := labelsOf(shop)
			shops[name] = name + "=" + shop
			if shop == "gone" {
				labels, shops[name] = "", name
			}
			following.nodes.relabel(name, labels)
			var members []string
			for _, member := range shops {
				members = append(members, member)
			}
			after, listed := following.Split(EndpointSlices, ref, object), newTopology(byShop, members...).Split(EndpointSlices, ref, object)
			if !slices.Equal(texts(after), texts(listed)) || after.stamp() != listed.stamp() {
				t.Fatalf("two replicas show %q and %q", texts(after), texts(listed))
			}
			if differs := !slices.Equal(texts(before), texts(after)); following.Outdated(ref, before) != differs {
				t.Fatalf("from %q to %q, Outdated says %t", texts(before), texts(after), !differs)
			}
		}
	})
}

// BenchmarkSplit takes a full slice apart, with 5,000 nodes in sites of three, and makes every site's text.
func BenchmarkSplit(b *testing.B) {
	var members, nodes []string
	for i := range 5000 {
		members = append(members, fmt.Sprint("n", i, "=", i/3))
		if i%50 == 0 {
			nodes = append(nodes, fmt.Sprint("n", i))
		}
	}
	topology, object := newTopology(byShop, members...), slice(nodes...)
	ref := EndpointSlices.RefOf(object)
	for b.Loop() {
		s := topology.Split(EndpointSlices, ref, object)
		for _, node := range nodes {
			s.For(s.SiteOf(node))
		}
	}
}
