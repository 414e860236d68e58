package bench

import (
	"fmt"
	"net/http"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/workload"
)

func (b *bench) latency() {
	// No proxy here: the baseline has none either.
	edge := b.NewEdge(b.cloud, "latency")
	edge.Args[0] = "--cloud=" + b.cloud.Address
	b.Start(edge.Process)
	defer edge.Kill()
	// Each side has a Secret of its own, so that neither pays for the other's watcher.
	names, watchers, samples := []string{"direct", "relayed"}, []*counter{}, make([][]time.Duration, 2)
	for i, c := range []api.Client{api.New(b.Cluster.URL, b.token), edge.API.As(b.token)} {
		b.Create(b.Path("secrets"), `{"metadata":{"name":%q},"data":{"text":%q}}`, names[i], workload.Noise(b.random, 1000))
		watchers = append(watchers, b.count(c, b.Path("secrets")+"?fieldSelector=metadata.name%3D"+names[i]))
		names[i] = b.Path("secrets/" + names[i])
	}
	for round := range 2000 {
		i, began := round%2, time.Now()
		b.Patch(names[i], `{"data":{"value":%q}}`, workload.Noise(b.random, 16))
		samples[i] = append(samples[i], (<-watchers[i].arrived).Sub(began))
		time.Sleep(2 * time.Millisecond)
	}
	stopAll(watchers)
	ratio := float64(quantile(samples[1], 0.5)) / float64(quantile(samples[0], 0.5))
	b.report(row{"From a write's start to the event, median",
		fmt.Sprintf("%s, %.2f times; p99 %s", ms(quantile(samples[1], 0.5)), ratio, ms(quantile(samples[1], 0.99))),
		fmt.Sprintf("%s; p99 %s", ms(quantile(samples[0], 0.5)), ms(quantile(samples[0], 0.99))), "1.5 times", 1.5 / ratio})
}

func (b *bench) burst() {
	const services, nodes = 2000, 40
	all := b.Path("services")
	b.CreateMany(all, services, func(i int) string { return workload.Service(b.random, i) })
	names := b.Get(b.Cluster, all).Get("items.#.metadata.name").Array()
	relabel := func(side string, watchers []*counter) time.Duration {
		defer stopAll(watchers)
		var rounds []time.Duration
		for round := 1; round <= 5; round++ {
			rounds = append(rounds, timed(func() {
				b.DoMany(services, http.MethodPatch, func(i int) (string, string) {
					return all + "/" + names[i].Str, fmt.Sprintf(`{"metadata":{"labels":{"release":"%s-%d"}}}`, side, round)
				})
				b.awaitLines(round*services, watchers...)
			}))
		}
		return quantile(rounds, 0.5)
	}
	var watchers []*counter
	for range nodes {
		direct, _ := b.direct()
		watchers = append(watchers, b.count(direct, all))
	}
	baseline := relabel("direct", watchers)
	var edges []*relay.Edge
	for i := range nodes {
		edges = append(edges, b.edge(fmt.Sprint("burst-", i)))
		defer edges[i].Kill()
		watchers[i] = b.count(edges[i].API, all)
	}
	took := relabel("relayed", watchers)
	b.expectNothingForwarded(edges[0])
	ratio := float64(took) / float64(baseline)
	b.report(row{"2,000 Services relabelled, 40 real nodes watching", fmt.Sprintf("%.1f s, %.2f times", took.Seconds(), ratio), fmt.Sprintf("%.1f s", baseline.Seconds()), "1.5 times", 1.5 / ratio})
}

func (b *bench) manyWatchers() {
	const events = 300
	b.ConfigMap("watched")
	var cpu, memory [2]float64
	for i, count := range []int{100, 1000} {
		edge, watchers := b.edge(fmt.Sprint("watchers-", count)), make([]*counter, count)
		b.Get(edge.API, b.Path("configmaps"))
		for w := range watchers {
			watchers[w] = b.count(edge.API, b.Path("configmaps"))
		}
		cpu[i] = edge.CPUDuring(func() {
			for e := range events {
				b.SetValue("watched", fmt.Sprint(count, e))
				b.awaitLines(e+1, watchers...)
			}
		}).Seconds() * 1000 / events
		memory[i] = edge.ResidentMiB()
		stopAll(watchers)
		edge.Kill()
	}
	b.report(row{"1,000 local watchers against 100", fmt.Sprintf("CPU an event %.1f and %.1f ms; memory %.0f and %.0f MiB", cpu[1], cpu[0], memory[1], memory[0]),
		"", "10 times at most", 10 / max(cpu[1]/cpu[0], memory[1]/memory[0])})
}

func (b *bench) tenfold() {
	var sync, inJSON, inProtobuf, memory [2]float64
	for i, count := range []int{2000, 20_000} {
		b.ensurePods(count)
		// A first node has the cloud list the pods, which is the apiserver's work.
		first := b.edge(fmt.Sprint("first-", count))
		b.sync(first, b.Path("pods"))
		first.Kill()
		var syncs, jsonLists, protobufLists []time.Duration
		for round := range 5 {
			edge := b.edge(fmt.Sprint("tenfold-", count, "-", round))
			syncs = append(syncs, timed(func() { b.sync(edge, b.Path("pods")) }))
			for range 5 {
				jsonLists = append(jsonLists, timed(func() { b.fetch(edge.API, b.Path("pods")) }))
			}
			for range 5 {
				protobufLists = append(protobufLists, timed(func() { b.fetch(edge.API.With("Accept", protobuf), b.Path("pods")) }))
			}
			memory[i] = max(memory[i], edge.ResidentMiB())
			b.expectNothingForwarded(edge)
			edge.Kill()
		}
		sync[i] = quantile(syncs, 0.5).Seconds()
		inJSON[i] = quantile(jsonLists, 0.5).Seconds() * 1000
		inProtobuf[i] = quantile(protobufLists, 0.5).Seconds() * 1000
	}
	figures := fmt.Sprintf("sync %.2f and %.2f s; list in JSON %.0f and %.1f ms, in protobuf %.0f and %.1f ms; memory %.0f and %.0f MiB",
		sync[1], sync[0], inJSON[1], inJSON[0], inProtobuf[1], inProtobuf[0], memory[1], memory[0])
	worst := max(sync[1]/sync[0], inJSON[1]/inJSON[0], inProtobuf[1]/inProtobuf[0], memory[1]/memory[0])
	b.report(row{"20,000 pods against 2,000", figures, "", "10 times at most", 10 / worst})
}
