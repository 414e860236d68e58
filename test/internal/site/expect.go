package site

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/metarelay/metarelay/test/internal/api"
)

// Summary is "TYPE name" for each event.
func Summary(events []api.Event) []string {
	summary := make([]string, len(events))
	for i, e := range events {
		summary[i] = strings.TrimSpace(e.Type + " " + e.Name)
	}
	return summary
}

// ExpectEvents waits until a watch has had exactly these changes, each as "TYPE name".
func (s *Site) ExpectEvents(w *api.Watch, want ...string) []api.Event {
	s.T.Helper()
	s.Eventually(fmt.Sprintf("the events %q", want), func() error {
		return Expect(w.Ended() || len(w.Changes()) >= len(want), "there are only %v", w.Changes())
	})
	got := w.Changes()
	if !slices.Equal(Summary(got), want) {
		s.T.Fatalf("got the events %v, want %q (all: %.2000q)", got, want, w.All())
	}
	return got
}

// ExpectStatus checks that an answer is a Status with a code, whose message has all the parts.
func (s *Site) ExpectStatus(answer api.Answer, code int, parts ...string) {
	s.T.Helper()
	if answer.Code != code || answer.Get("kind").Str != "Status" || answer.Get("code").Int() != int64(code) {
		s.T.Fatalf("got %s, want a Status with code %d", answer, code)
	}
	for _, part := range parts {
		if message := answer.Get("message").Str; !strings.Contains(message, part) {
			s.T.Fatalf("the message %q does not say %q", message, part)
		}
	}
}

// ExpectExpired waits until a watch has ended with 410.
func (s *Site) ExpectExpired(w *api.Watch) {
	s.T.Helper()
	s.Until("the watch to end", w.Ended)
	if all := w.All(); len(all) == 0 || all[len(all)-1].Type != "ERROR" || all[len(all)-1].Get("code").Int() != http.StatusGone {
		s.T.Fatalf("the watch did not end with 410: %v", all)
	}
}

// AwaitSame waits until a list has the same items as the cluster's, byte for byte.
func (s *Site) AwaitSame(c api.Client, uri string) api.Answer {
	s.T.Helper()
	var got api.Answer
	s.Eventually(uri+" to be as in the cluster", func() error {
		want := s.Get(s.Cluster, uri)
		got = c.Get(s.T.Context(), uri)
		return Expect(got.OK() && got.Get("items").Raw == want.Get("items").Raw && got.Get("kind").Str == want.Get("kind").Str, "got %s\nwant %s", got, want)
	})
	return got
}

// Names lists the names in a list.
func Names(list api.Answer) string {
	var names []string
	for _, name := range list.Get("items.#.metadata.name").Array() {
		names = append(names, name.Str)
	}
	return strings.Join(names, " ")
}

// ExpectNames checks the names in a list, given with spaces between.
func (s *Site) ExpectNames(c api.Client, uri, want string) api.Answer {
	s.T.Helper()
	list := s.Get(c, uri)
	if got := Names(list); got != want {
		s.T.Fatalf("%s has %q, want %q", uri, got, want)
	}
	return list
}
