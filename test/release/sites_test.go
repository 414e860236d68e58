//go:build release

package release

import (
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/shops"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestInformersOnAReleasedEdgeFollowTheirSite(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		s := shops.Shops{Site: site.New(t, plane, relay.Binaries{Cloud: today.Cloud, Edge: release.Edge})}
		cloud := s.Cloud()
		edge := s.Edge(cloud, "a1")
		s.Node("a1", "a")
		s.Node("b1", "b")
		s.Service("till")
		s.SetEndpoints("till", "1@a1", "2@b1", "3")
		informed := s.Inform(edge.API)
		informed.Await("till", "1")

		s.SetEndpoints("till", "1@a1", "4@b1", "3")
		s.Move("b1", "a")
		informed.Await("till", "1 4")

		s.Cut(edge)
		s.Move("a1", "c")
		s.Mend(edge)
		informed.Await("till", "1")

		cloud.Kill()
		s.Annotate("till", "null")
		s.Start(cloud.Process)
		informed.Await("till", "1 3 4")
	})
}
