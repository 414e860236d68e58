package passthrough

import (
	"io"
	"net"
	"net/netip"
	"testing"

	"github.com/metarelay/metarelay/edge/internal/pods"
	"github.com/metarelay/metarelay/internal/flow"
)

func TestEachPodsConnectionGoesWhereItCanBeTrusted(t *testing.T) {
	from := netip.MustParseAddr("10.0.0.1")
	at, out := pods.Status{Addresses: []netip.Addr{from}}, map[string]string{pods.OptOutLabel: "false"}
	for name, c := range map[string]struct {
		pods   []*pods.Pod
		onHost bool
		want   way
	}{
		"nobody's":             {[]*pods.Pod{{Direct: true}}, false, unknown},
		"new":                  {[]*pods.Pod{{Status: at}}, false, toEdge},
		"old":                  {[]*pods.Pod{{Status: at, Direct: true}}, false, toEither},
		"opted out":            {[]*pods.Pod{{Status: at, Labels: out}}, false, toApiserver},
		"after one that ended": {[]*pods.Pod{{Status: pods.Status{Addresses: at.Addresses, Ended: true}, Labels: out}, {Status: at}}, false, toEdge},
		"the host":             {[]*pods.Pod{{Direct: true}}, true, toEdge},
		"beside an old one":    {[]*pods.Pod{{HostNetwork: true, Direct: true}, {HostNetwork: true}}, true, toEither},
		"beside one opted out": {[]*pods.Pod{{HostNetwork: true, Labels: out}}, true, toEither},
	} {
		if got := wayOf(&pods.State{Pods: c.pods}, from, c.onHost); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func pair(t *testing.T) (dialer, accepter net.Conn) {
	l, err := (&net.ListenConfig{}).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	if dialer, err = (&net.Dialer{}).DialContext(t.Context(), "tcp", l.Addr().String()); err != nil {
		t.Fatal(err)
	}
	if accepter, err = l.Accept(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = dialer.Close(), accepter.Close() })
	return dialer, accepter
}

func TestAnswerStillComesAfterTheClientHasClosedItsHalf(t *testing.T) {
	client, near := pair(t)
	far, apiserver := pair(t)
	go splice(t.Context(), near, far)
	_, _ = io.WriteString(client, "question")
	_ = flow.CloseWrite(client)
	question, _ := io.ReadAll(apiserver)
	_, _ = io.WriteString(apiserver, "answer")
	_ = apiserver.Close()
	if answer, _ := io.ReadAll(client); string(question) != "question" || string(answer) != "answer" {
		t.Errorf("%q and %q arrived", question, answer)
	}
}
