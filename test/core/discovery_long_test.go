//go:build core

package core

import (
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/faultlink"
)

func TestNewGroupThatWasAnsweredOnlineIsThereOfflineThoughTheCloudIsSlow(t *testing.T) {
	s := newSite(t)
	apiserver, upstream := s.ClusterBehindLink()
	cloud := s.CloudAs(s.Kubeconfig("cloud", apiserver))
	edge := s.Edge(cloud, "edge")
	s.Get(edge.API, "/apis/apps/v1")

	// A look at the cluster's discovery takes several requests in a row, and a forwarded read only one.
	upstream.Set(faultlink.Conditions{Delay: 125 * time.Millisecond})
	document := "/apis/" + s.CRD("mice").Group + "/v1"
	online := s.Get(edge.API, document)
	s.Cut(edge)
	if offline := s.Get(edge.API, document); string(offline.Body) != string(online.Body) {
		t.Errorf("offline it is %s, and online it was %s", offline, online)
	}
}
