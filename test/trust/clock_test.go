package trust

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/relay"
)

func TestClockThatIsHoursOffRefusesNoKnownToken(t *testing.T) {
	skewed, err := relay.BuildSkewedEdge(t.Context(), t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	s := newSite(t)
	cloud, secrets := s.Cloud(), s.Path("secrets")
	account, _ := s.Reader("app", "secrets")
	for _, hours := range []int{2, -2} {
		edge := s.NewEdge(cloud, fmt.Sprint("edge", hours), "--offline-token-grace=1h")
		edge.Skew(skewed, hours)
		s.Start(edge.Process)
		s.AwaitOnline(edge)
		date, err := http.ParseTime(s.Get(edge.Admin, "/healthz").Header.Get("Date"))
		if off := time.Until(date).Round(time.Hour); err != nil || off != time.Duration(hours)*time.Hour {
			t.Fatalf("the edge's clock is %s ahead, not %d hours: %v", off, hours, err)
		}
		known := []string{s.PodToken(account.Name, edge.Name, edge.Name), opaqueToken(s, "user")}
		for _, token := range known {
			s.Get(edge.API.As(token), secrets)
		}
		dead := s.Reissue(known[0], time.Now().Add(-10*time.Minute))
		s.Cut(edge)
		for range 2 {
			for _, token := range append(known, s.NextPodToken(account.Name, edge.Name)) {
				s.Get(edge.API.As(token), secrets)
			}
			s.ExpectStatus(edge.API.As(dead).Get(t.Context(), secrets), http.StatusUnauthorized)
			s.Crash(edge.Process)
		}
	}
}

func TestTokenThatExpiresWhileTheApiserverIsDownOutlastsADropOfTheLink(t *testing.T) {
	s := newCluster(t)
	cloud, secrets := s.Cloud(), s.Path("secrets")
	edge := s.Edge(cloud, "edge")
	account, _ := s.Reader("app", "secrets")
	// The apiserver takes a token for a minute past its expiry, so this one has a few seconds left.
	dies := time.Now().Add(15 * time.Second)
	caller := edge.API.As(s.Reissue(account.Token, dies.Add(-time.Minute)))
	s.Get(caller, secrets)
	s.Plane.APIServer.Kill()
	s.Until("the token to die", func() bool { return time.Since(dies) > 2*time.Second })

	s.Get(caller, secrets)
	s.Cut(edge)
	s.Mend(edge)
	s.Get(caller, secrets)
	s.Crash(edge.Process)
	s.AwaitOnline(edge)
	s.Get(caller, secrets)
	s.Cut(edge)
	s.Get(caller, secrets)

	s.Start(s.Plane.APIServer)
	s.Mend(edge)
	s.AwaitCode(caller, secrets, http.StatusUnauthorized)
}
