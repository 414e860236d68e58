package robustness

import (
	"fmt"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
)

func (r *run) ended(cloud *relay.Cloud) { r.ends[cloud] = append(r.ends[cloud], time.Now()) }

var leadLine = regexp.MustCompile(`(?m)^I(\d{4} \S+) .*"This replica (leads|no longer leads)"`)

// terms reads the replicas' logs. A term that was not given up lasts until its process ends.
func (r *run) terms() (terms []Term) {
	now := time.Now()
	for _, cloud := range r.clouds {
		for _, line := range leadLine.FindAllStringSubmatch(cloud.Output(), -1) {
			at, err := time.ParseInLocation("2006 0102 15:04:05.000000", fmt.Sprint(now.Year(), " ", line[1]), time.Local)
			r.Must(err)
			if line[2] != "leads" {
				terms[len(terms)-1].End = at
				continue
			}
			ends := append(slices.Clone(r.ends[cloud]), time.Now())
			terms = append(terms, Term{cloud.Address, at, ends[slices.IndexFunc(ends, at.Before)]})
		}
	}
	return terms
}

func (r *run) awaitLeader() (leader *relay.Cloud) {
	r.Until("a leader", func() bool {
		for _, leader = range r.clouds {
			if r.Metric(leader.Admin, "metarelay_cloud_leader") == 1 {
				return true
			}
		}
		return false
	})
	return leader
}

func TestReplicasAreKilledAndRestartedInTurn(t *testing.T) {
	underLoad(t, setting{}, func(r *run) {
		for turn := range 2 * replicas {
			// First each in turn, then whichever leads.
			cloud, leader := r.clouds[turn%replicas], r.awaitLeader()
			if turn >= replicas {
				cloud = leader
			}
			for i, n := range r.nodes {
				n.Link.Retarget(r.clouds[(slices.Index(r.clouds, cloud)+1+i)%replicas].Address)
			}
			r.restart(cloud, (*process.Process).Kill)
			r.calm(0)
		}
		if r.awaitLeader(); len(r.terms()) <= replicas {
			t.Errorf("the lead hardly moved: %v", r.terms())
		}
	})
}

func TestOneLeaderCatchesAnOverlap(t *testing.T) {
	term := func(start, end int64) Term { return Term{"replica", time.Unix(start, 0), time.Unix(end, 0)} }
	if OneLeader([]Term{term(5, 9), term(1, 5)}) != nil || OneLeader([]Term{term(4, 9), term(1, 5)}) == nil {
		t.Error("the checker does not tell successive terms from overlapping ones")
	}
}
