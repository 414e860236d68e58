// Package endtoend runs tests of test/e2e once more, in a setting that environment variables change.
package endtoend

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/tools"
)

// Run runs the named tests, fails unless each of them ran and passed, and returns their output.
func Run(t *testing.T, env []string, tests ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", "test", "-v", "-vet=off", "-count=1", "-parallel=8", "-run=^("+strings.Join(tests, "|")+")$", "./test/e2e")
	cmd.Dir, cmd.Env = tools.Root(), append(os.Environ(), env...)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	for _, test := range tests {
		if !strings.Contains(string(output), "--- PASS: "+test+" ") {
			t.Errorf("%s did not run", test)
		}
	}
	return string(output)
}

// WithinANamespace are main end-to-end tests that read nothing outside their own namespace.
var WithinANamespace = []string{
	"TestWatchersFromAnyVersionMissNothing", "TestInformersSyncByStreamingAndPlainList", "TestOnlyDifferencesCrossAfterAnOutageAndACloudRestart",
	"TestWritesConformAndAreReadBack", "TestLostRightEndsReadsAndWatchesAndTakesTheViewAlong", "TestPodsTokenWorksOnItsNodeUntilThePodGoes",
	"TestRevokedNodeIsDroppedAndKeptOutByEveryReplica", "TestTokensAreListedDeletedAndClaimOnlyFreeNames", "TestLeaderDeletesExpiredTokensAlone",
	"TestNodeListFollowsANodeThroughFailoverWithoutSteadyWrites", "TestSIGTERMStopsBothProgramsCleanly",
}

// Main are the tests that another build of the cloud, or another kind of cluster, must pass.
var Main = append([]string{
	"TestEventsListsAndGetsEqualTheApiservers", "TestClusterScopedKindsAndNodeSelectors", "TestWatchersShareViewsAndOneApiserverWatch",
	"TestRelistInTheCloudLosesNoDeletion", "TestReadsConformOnlineAndOffline", "TestPlainEndpointIsTheNodeUnderTheNodeAuthorizer",
	"TestVerdictsEqualTheApiserversAndOfflineDiscloseNothingNew",
}, WithinANamespace...)
