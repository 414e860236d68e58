package catalog

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

func (r *rig) watchOverlapping(views int) (queries []Query) {
	for i := range views {
		queries = append(queries, r.selecting("reader", "a", fmt.Sprint("!absent-", i)))
		r.watch(queries[i])
	}
	return queries
}

func TestOverlappingViewsFetchWhatTheyMissOnce(t *testing.T) {
	withCatalog(t, func(t *testing.T, r *rig) {
		r.fill("a", 3, 100)
		r.watch(by("reader", "a/0"))
		queries := r.watchOverlapping(5)
		r.Cut()
		before := r.Sent()
		r.Delete("a/2")
		r.fill("a", 2, 200)
		r.Put("a/new", 100)
		r.Connect()
		time.Sleep(leastPatience - time.Millisecond)
		synctest.Wait()
		for _, v := range r.index.all() {
			if !v.peek().live() {
				t.Errorf("%s has not caught up", v.scope)
			}
		}
		if sent := r.Sent() - before; sent != 3 {
			t.Errorf("%d pods are sent for 3 that differ", sent)
		}
		for _, q := range queries {
			r.expectCount(q, 3)
		}
	})
}

func TestViewWaitsOnlySoLongForAnotherAndNotAtAllForAWrite(t *testing.T) {
	for name, c := range map[string]struct {
		hurry func(*rig)
		limit time.Duration
	}{
		"left alone": {func(*rig) {}, 2 * leastPatience},
		"written to": {func(r *rig) { _, _ = r.write("a/0", 100) }, leastPatience / 2},
	} {
		t.Run(name, func(t *testing.T) {
			withCatalog(t, func(t *testing.T, r *rig) {
				r.fill("a", 1, 100)
				r.watch(by("reader", "a"))
				v := r.index.all()[0]
				r.Cut()
				r.Put("a/new", 100)
				stuck := r.turns.take(v)
				defer stuck.End()
				began := time.Now()
				r.Connect()
				time.Sleep(leastPatience / 10)
				if v.peek().live() {
					t.Fatal("it has not waited")
				}
				c.hurry(r)
				time.Sleep(c.limit - time.Since(began))
				if !v.peek().live() || time.Since(began) > c.limit {
					t.Errorf("it waits for more than %s", c.limit)
				}
			})
		})
	}
}
