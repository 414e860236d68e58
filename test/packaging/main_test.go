//go:build packaging

// Package packaging tests what is shipped beside the source: the chart, the
// monitoring files and the builds. Its tests compile much, so they have a target of their own.
package packaging

import (
	"bytes"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// build returns the programs as the other tests have them.
func build(t *testing.T) relay.Binaries {
	t.Helper()
	binaries, err := relay.Build(t.Context(), t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	return binaries
}

// expectRelay checks that a change reaches a watcher on a node.
func expectRelay(s *site.Site, edge *relay.Edge) {
	s.T.Helper()
	w := s.Watch(edge.API, s.Path("configmaps"))
	s.ConfigMap("a")
	s.ExpectEvents(w, "ADDED a")
}

// endToEnd runs the named end-to-end tests, and fails unless each of them ran and passed.
func endToEnd(t *testing.T, env []string, tests ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", "test", "-v", "-vet=off", "-count=1", "-parallel=8", "-run=^("+strings.Join(tests, "|")+")$", "./test/e2e")
	cmd.Dir, cmd.Env = tools.Root(), append(os.Environ(), env...)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	for _, test := range tests {
		if !bytes.Contains(output, []byte("--- PASS: "+test+" ")) {
			t.Errorf("%s did not run", test)
		}
	}
}

// withinANamespace are main end-to-end tests that read nothing outside their own namespace.
var withinANamespace = []string{
	"TestWatchersFromAnyVersionMissNothing", "TestInformersSyncByStreamingAndPlainList", "TestOnlyDifferencesCrossAfterAnOutageAndACloudRestart",
	"TestWritesConformAndAreReadBack", "TestLostRightEndsReadsAndWatchesAndTakesTheViewAlong", "TestPodsTokenWorksOnItsNodeUntilThePodGoes",
	"TestRevokedNodeIsDroppedAndKeptOutByEveryReplica", "TestTokensAreListedDeletedAndClaimOnlyFreeNames", "TestLeaderDeletesExpiredTokensAlone",
	"TestNodeListFollowsANodeThroughFailoverWithoutSteadyWrites", "TestSIGTERMStopsBothProgramsCleanly",
}

var mainTests = append([]string{
	"TestEventsListsAndGetsEqualTheApiservers", "TestClusterScopedKindsAndNodeSelectors", "TestWatchersShareViewsAndOneApiserverWatch",
	"TestRelistInTheCloudLosesNoDeletion", "TestReadsConformOnlineAndOffline", "TestPlainEndpointIsTheNodeUnderTheNodeAuthorizer",
	"TestVerdictsEqualTheApiserversAndOfflineDiscloseNothingNew",
}, withinANamespace...)
