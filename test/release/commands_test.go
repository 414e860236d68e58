//go:build release

package release

import (
	"cmp"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
)

var (
	commandSection = regexp.MustCompile(`(?s)\nAvailable Commands:\n(.*?)\n\n`)
	commandLine    = regexp.MustCompile(`(?m)^  (\S+)`)
	// flagLine has the shorthand, the name, the type and the description.
	flagLine = regexp.MustCompile(`(?m)^ +(?:(-\w), )?(--[\w-]+)(?: (\S+))?  +(.*)$`)
	// flagDefault matches the value that pflag appends, and not prose such as "(default off)".
	flagDefault = regexp.MustCompile(`\(default (".*"|\[.*\]|-?\d\S*|true)\)$`)
)

// output runs a program that must succeed.
func output(t *testing.T, program string, args ...string) string {
	t.Helper()
	text, err := relay.Run(t.Context(), program, args...)
	must(t, err)
	return text
}

// commandFacts describes a command and all below it, given a way to get each one's help.
func commandFacts(help func(subcommand []string) string, subcommand ...string) facts {
	text := help(subcommand)
	name := strings.Join(append([]string{"$"}, subcommand...), " ")
	found := facts{}.Insert(name + " is a command")
	for _, match := range flagLine.FindAllStringSubmatch(text, -1) {
		shorthand, flag, kind, description := match[1], match[2], cmp.Or(match[3], "bool"), match[4]
		value := "empty"
		if printed := flagDefault.FindStringSubmatch(description); printed != nil {
			value = printed[1]
		}
		found.Insert(fmt.Sprintf("%s %s takes %s, by default %s", name, flag, kind, value))
		if shorthand != "" {
			found.Insert(fmt.Sprintf("%s %s is short for %s", name, shorthand, flag))
		}
	}
	if section := commandSection.FindStringSubmatch(text); section != nil {
		for _, match := range commandLine.FindAllStringSubmatch(section[1], -1) {
			found = found.Union(commandFacts(help, slices.Concat(subcommand, match[1:])...))
		}
	}
	return found
}

// eachProgram runs a test for the cloud and for the edge of each release, with the paths of both versions.
func eachProgram(t *testing.T, test func(t *testing.T, before, after string)) {
	eachRelease(t, func(t *testing.T, release build) {
		t.Run(filepath.Base(release.Cloud), func(t *testing.T) { test(t, release.Cloud, today.Cloud) })
		t.Run(filepath.Base(release.Edge), func(t *testing.T) { test(t, release.Edge, today.Edge) })
	})
}

func helpOf(t *testing.T, program string) func([]string) string {
	return func(subcommand []string) string {
		return output(t, program, slices.Concat(subcommand, []string{"--help"})...)
	}
}

func TestCommandsAndFlagsKeepTheirNamesAndDefaults(t *testing.T) {
	eachProgram(t, func(t *testing.T, before, after string) {
		expectKept(t, commandFacts(helpOf(t, before)), commandFacts(helpOf(t, after)))
	})
}

func TestCommandCheckFindsWhatIsRemovedOrChanged(t *testing.T) {
	t.Parallel()
	help := helpOf(t, released[0].Cloud)
	changes := strings.NewReplacer(
		"--drain-time duration", "--drain duration", "(default 24h0m0s)", "(default 1h0m0s)", "-o, --output", "    --output",
		"\n  zsh ", " ", // the line no longer begins with a command
		"(default all)", "(all unless given)",
	)
	before := commandFacts(help)
	after := commandFacts(func(subcommand []string) string { return changes.Replace(help(subcommand)) })
	want := []string{"$ --drain-time takes duration, by default 20s", "$ token create --ttl takes duration, by default 24h0m0s", "$ node list -o is short for --output"}
	for fact := range commandFacts(help, "completion", "zsh") {
		want = append(want, fact)
	}
	expectLost(t, before, after, want...)
}
