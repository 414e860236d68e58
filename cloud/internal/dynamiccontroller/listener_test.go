package dynamiccontroller

import (
	"fmt"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// BenchmarkFanOut sends one pod's change to the one node that wants it.
func BenchmarkFanOut(b *testing.B) {
	must := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	pods := newShape(&protocol.Resource{Namespaced: true, Fields: []protocol.Field{{Name: selector.NodeField}}})
	pod := func(version int) *entry {
		r, err := record.Parse(fmt.Appendf(nil,
			`{"metadata":{"name":"a","namespace":"b","resourceVersion":"%d","labels":{"app":"c"},"annotations":{"note":%q}},"spec":{"nodeName":"node-0"}}`, version, strings.Repeat("x", 3000)))
		must(err)
		e := pods.entryOf(r)
		e.keep(r.JSON, formSet{wholeObjects: true})
		return e
	}
	for _, count := range []uint64{100, 10_000} {
		all := newListeners()
		for i := range count {
			scope, err := selector.Parse(protocol.Scope{Version: "v1", Resource: "pods", Fields: fmt.Sprint("spec.nodeName=node-", i)})
			must(err)
			matcher, err := pods.bind(scope)
			must(err)
			all.add(&SelectorListener{stream: &exchange.Stream{Address: exchange.Address{Session: i}}, selector: scope, matcher: matcher}, protocol.Digest{})
		}
		old, next, version := pod(1), pod(2), uint64(2)
		b.Run(fmt.Sprint(count, " listeners"), func(b *testing.B) {
			delivered := 0
			for b.ReportAllocs(); b.Loop(); version++ {
				all.fanOut(&event{old: old, new: next, version: version}, newObjects(), func(d exchange.Delivery) { delivered += len(d.To) })
			}
			if delivered != b.N {
				b.Fatalf("%d events made %d deliveries", b.N, delivered)
			}
		})
	}
}
