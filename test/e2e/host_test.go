package e2e

import (
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func TestBeehiveHostsRelayAWatchAndTheirOwnMessagesInOrder(t *testing.T) {
	hosts := compile(t, ".", "./examples/...")
	s := newSite(t)
	cloud := s.NewCloud("")
	edge := s.NewEdge(cloud, "edge", "--every=5ms")
	cloud.Path, edge.Path = filepath.Join(hosts, "cloudcore"), filepath.Join(hosts, "edgecore")
	s.Start(cloud.Process)
	s.Start(edge.Process)
	s.AwaitOnline(edge)
	w := s.Watch(edge.API, s.Path("configmaps"))
	s.ConfigMap("a")
	s.ExpectEvents(w, "ADDED a")

	// The name in an answer is the one that the controller was told.
	answers := func() (numbers []int) {
		for _, found := range regexp.MustCompile(`display: "`+regexp.QuoteMeta(edge.Name)+` said (\d+)"`).FindAllStringSubmatch(edge.Output(), -1) {
			number, _ := strconv.Atoi(found[1])
			numbers = append(numbers, number)
		}
		return numbers
	}
	s.Until("100 answers", func() bool { return len(answers()) >= 100 })
	for i, number := range answers() {
		if number != i+1 {
			t.Fatalf("on a steady link, the answers are %v", answers())
		}
	}
	s.Cut(edge)
	before := len(edge.Output())
	s.Until("a message to fail", func() bool { return strings.Contains(edge.Output()[before:], ": not connected") })
	seen := len(answers())
	s.Mend(edge)
	s.Until("more answers", func() bool { return len(answers()) > seen+20 })
	if all := answers(); !slices.IsSorted(all) || len(slices.Compact(slices.Clone(all))) != len(all) {
		t.Errorf("across an outage, the answers are %v", all)
	}

	s.Until("the host's job to lead", func() bool { return strings.Contains(cloud.Output(), "leading in a cluster of") })
	s.Must(edge.Stop())
	s.Must(cloud.Stop())
	output := cloud.Output()
	for _, want := range []string{"module cloudhub got hello", "module dynamiccontroller got hello", `not sent: node "stranger": not connected`} {
		if !strings.Contains(output, want) || len(regexp.MustCompile(`module \S+ got`).FindAllString(output, -1)) != 2 {
			t.Errorf("the host did not print %q, or its modules got the relay's messages:\n%s", want, output)
		}
	}
}
