//go:build linux && node

package kubelet

import (
	"bytes"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/tidwall/sjson"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestLeaseRenewalTakesFewBytesAndHasTheApiserversAnswer(t *testing.T) {
	// With the headers of three packets, that is 300 B.
	const leases, most = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", 300 - 3*52
	n := newNode(t)
	first := n.Do(n.kubelet, http.MethodPost, leases, fmt.Sprintf(`{"metadata":{"name":%q},"spec":{"holderIdentity":%[1]q}}`, n.Name))
	renew := func(lease api.Answer) api.Answer {
		body, err := sjson.SetBytes(lease.Body, "spec.renewTime", time.Now().UTC().Format("2006-01-02T15:04:05.000000Z"))
		n.Must(err)
		return n.kubelet.Do(t.Context(), http.MethodPut, leases+"/"+n.Name, string(body))
	}
	lease, audited := first, sets.New[string]()
	cost := n.UsualCost(n.Edge, func(round int) {
		lease = renew(lease)
		audited.Insert(lease.Header.Get("Audit-Id"))
		if theirs := n.Get(n.Cluster, leases+"/"+n.Name); !bytes.Equal(lease.Body, theirs.Body) || audited.Len() != round+1 {
			t.Errorf("got %s with %v, want %s", lease, lease.Header, theirs)
		}
	})
	if cost > most {
		t.Errorf("a renewal takes %d B, want %d at most", cost, most)
	}
	n.ExpectStatus(renew(first), http.StatusConflict)
}

func TestPodsChangeComesDownOnceThoughTheKubeletGetsItByName(t *testing.T) {
	n := newNode(t)
	n.pod("till", "", "")
	var last api.Answer
	cost := n.UsualCost(n.Edge, func(round int) {
		n.Get(n.kubelet, n.Path("pods/till"))
		last = n.report("till", "10.0.0.1", round%2 == 0)
		n.Must(last.Err())
	})
	if cost > 400 {
		t.Errorf("a get and a report take %d B", cost)
	}
	n.powerCut()
	if got := n.Get(n.kubelet, n.Path("pods/till")); !bytes.Equal(got.Body, last.Body) {
		t.Errorf("offline, the pod is %s, want %s", got, last)
	}
}

func TestNewPodComesAsADifferenceFromItsSibling(t *testing.T) {
	n := newNode(t)
	w := n.Watch(n.kubelet, n.podsPath())
	cost := n.UsualCost(n.Edge, func(round int) {
		n.Create(n.Path("pods"), `{"metadata":{"name":"job-%d"},"spec":{"nodeName":%q,"containers":[{"name":"c","image":"i","args":[%q]}]}}`,
			round, n.Name, site.Noise("arguments", 2000))
		n.Until("the pod", func() bool { return len(w.Changes()) == round+1 })
	})
	if cost > 300 {
		t.Errorf("a pod takes %d B", cost)
	}
	n.AwaitSame(n.kubelet, n.Path("pods/job-3"))
}

// countReviews has the apiserver count those that the account of cloudWith asks for.
func countReviews(s *site.Site) func() float64 {
	s.Create("/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas", `{"metadata":{"name":%q},"spec":{"matchingPrecedence":500,
		"priorityLevelConfiguration":{"name":"exempt"},"rules":[{"subjects":[{"kind":"ServiceAccount","serviceAccount":{"namespace":%[1]q,"name":"cloud"}}],
		"resourceRules":[{"verbs":["create"],"apiGroups":["authorization.k8s.io"],"resources":["subjectaccessreviews"],"clusterScope":true}]}]}}`, s.Namespace)
	return func() float64 {
		return s.Metric(s.Cluster, "apiserver_flowcontrol_dispatched_requests_total", `flow_schema="`+s.Namespace+`"`)
	}
}

func TestNodesRightsNeedNoPollAndEndWithTheirPod(t *testing.T) {
	// The cloud's other polls are 10 s apart.
	const secrets, period = 20, 22 * time.Second
	s := newSite(t)
	n := startNode(s, s.CloudAs(cloudWith(s, signingRules...)), "shop")
	reviewed := countReviews(s)
	var watches []*api.Watch
	for i := range secrets {
		name := fmt.Sprint("own-", i)
		s.Secret(name)
		n.pod(name, "", fmt.Sprintf(`"volumes":[{"name":"v","secret":{"secretName":%q}}],`, name))
		uri := s.Path("secrets") + "?fieldSelector=metadata.name%3D" + name
		s.AwaitCode(n.kubelet, uri, http.StatusOK)
		watches = append(watches, s.Watch(n.kubelet, uri))
	}
	s.Eventually("a time without polls", func() error {
		before := reviewed()
		time.Sleep(period)
		reviews := reviewed() - before
		return site.Expect(before > 0 && reviews < secrets, "there were %v reviews, after %v", reviews, before)
	})

	s.Delete(s.Path("pods/own-0?gracePeriodSeconds=0"))
	s.AwaitCode(n.kubelet, s.Path("secrets")+"?fieldSelector=metadata.name%3Down-0", http.StatusForbidden)
	s.Patch(s.Path("secrets/own-1"), `{"metadata":{"labels":{"still":"held"}}}`)
	s.ExpectEvents(watches[1], "ADDED own-1", "MODIFIED own-1")
}
