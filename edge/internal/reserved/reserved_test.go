package reserved

import (
	"fmt"
	"net"
	"net/http/httptrace"
	"net/netip"
	"slices"
	"testing"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
)

func TestAddressInUseOutlastsManyOthersAndARestart(t *testing.T) {
	s, cloud := nodetest.Store(t), netip.MustParseAddr("192.0.2.7")
	trace := httptrace.ContextClientTrace(Load(s).Trace(t.Context()))
	for i := range 2 * maxLearned {
		trace.ConnectStart("tcp", cloud.String()+":10010")
		trace.DNSDone(httptrace.DNSDoneInfo{Addrs: []net.IPAddr{{IP: net.ParseIP(fmt.Sprint("198.51.100.", i))}}})
	}
	all, _ := Load(s).All()
	if len(all) != maxLearned || !slices.Contains(all, cloud) || !slices.Contains(all, netip.MustParseAddr("198.51.100.127")) {
		t.Errorf("it has %v", all)
	}
}
