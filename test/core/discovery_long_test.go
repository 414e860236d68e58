//go:build core

package core

import (
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
)

func TestNewGroupThatWasAnsweredOnlineIsThereOfflineThoughTheCloudIsSlow(t *testing.T) {
	s := newSite(t)
	upstream, err := faultlink.Start(strings.TrimPrefix(s.Cluster.URL, "https://"))
	s.Must(err)
	t.Cleanup(upstream.Close)
	cloud := s.CloudAs(s.Kubeconfig("cloud", api.New("https://"+upstream.Address, s.Cluster.Token)))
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
