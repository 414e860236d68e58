// Package reserved knows the addresses that the link needs: the cloud's or its proxy's, and the name servers'. No Service may claim them on this node.
package reserved

import (
	"context"
	"encoding/json"
	"net/http/httptrace"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/metarelay/metarelay/edge/internal/store"
)

const (
	entry = "reserved"
	// maxLearned is far above the addresses of one cloud. The oldest goes.
	maxLearned = 64
)

// The second has the real servers where the first names systemd's stub.
var resolverFiles = []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"}

// Addresses learns them from each attempt to connect. So a node that has been cut off by a Service finds its way back.
type Addresses struct {
	// Fixed.
	store *store.Store
	fixed []netip.Addr

	// mu is held while the store is written, so that it has the changes in order.
	mu sync.Mutex
	// learned has the latest last.
	learned []netip.Addr
	changed chan struct{}
}

// Load begins with some fixed addresses, and those that were learned before.
func Load(s *store.Store, fixed ...netip.Addr) *Addresses {
	a := &Addresses{store: s, fixed: fixed, changed: make(chan struct{})}
	_ = json.Unmarshal(s.Entries(store.Node)[entry], &a.learned) // they are learned again
	return a
}

// All returns them in order, and a channel that is closed when they change.
func (a *Addresses) All() ([]netip.Addr, <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.SortedFunc(slices.Values(slices.Concat(a.fixed, a.learned)), netip.Addr.Compare), a.changed
}

// Trace returns the context for one attempt to connect.
func (a *Addresses) Trace(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		DNSStart: func(httptrace.DNSStartInfo) { a.learn(nameServers()...) },
		DNSDone: func(info httptrace.DNSDoneInfo) {
			var found []netip.Addr
			for _, resolved := range info.Addrs {
				address, _ := netip.AddrFromSlice(resolved.IP)
				found = append(found, address)
			}
			a.learn(found...)
		},
		ConnectStart: func(_, to string) {
			address, _ := netip.ParseAddrPort(to) // the zero value is left out
			a.learn(address.Addr())
		},
	})
}

func (a *Addresses) learn(addresses ...netip.Addr) {
	a.mu.Lock()
	defer a.mu.Unlock()
	news := false
	for _, address := range addresses {
		if address = address.Unmap().WithZone(""); !address.IsValid() || address.IsLoopback() {
			continue
		}
		news = news || !slices.Contains(a.learned, address)
		a.learned = append(slices.DeleteFunc(a.learned, func(other netip.Addr) bool { return other == address }), address)
	}
	if !news {
		return
	}
	a.learned = a.learned[max(len(a.learned)-maxLearned, 0):]
	text, _ := json.Marshal(a.learned) //nolint:errchkjson // plain fields only
	a.store.Save(store.Node, map[string][]byte{entry: text})
	close(a.changed)
	a.changed = make(chan struct{})
}

func nameServers() (servers []netip.Addr) {
	for _, file := range resolverFiles {
		text, _ := os.ReadFile(file) // a node need not have either
		for line := range strings.Lines(string(text)) {
			if words := strings.Fields(line); len(words) > 1 && words[0] == "nameserver" {
				server, _ := netip.ParseAddr(words[1]) // the zero value is left out
				servers = append(servers, server)
			}
		}
	}
	return servers
}
