package contact

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/uplink"
)

// stop stores what a tracker knows.
func stop(t *testing.T, tracker *Tracker) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := tracker.Run(ctx); err != nil {
		t.Fatal(err)
	}
}

func TestOutageOfTheApiserverGoesOnThroughNewConnectionsAndRestarts(t *testing.T) {
	cloud, s := nodetest.NewCloud(), nodetest.Store(t)
	tracker := New(s, cloud.Uplink, time.Hour, time.Time{})
	cloud.Connect()
	cloud.Greet(false, 0)
	if _, inOutage := tracker.Outage(); inOutage || tracker.Lost() != nil {
		t.Fatal("there is an outage from the start")
	}
	cloud.Greet(true, 0)
	first, inOutage := tracker.Outage()
	if !inOutage || !errors.Is(tracker.Lost(), uplink.ErrClusterDown) {
		t.Fatal("an apiserver that is down is no outage")
	}
	cloud.Cut()
	cloud.Connect()
	tracker.Outage() // before the greeting
	cloud.Greet(true, time.Hour)
	stop(t, tracker)
	later, _ := New(s, nodetest.NewCloud().Uplink, time.Hour, time.Now().Add(time.Hour)).Outage()
	if !later.Reached.Equal(first.Reached) || !later.Began.Equal(first.Began) {
		t.Errorf("the outage %+v has become %+v", first, later)
	}
}

func TestClustersTimeOutlastsARestartWhicheverWayTheClockIsOff(t *testing.T) {
	for _, ahead := range []time.Duration{3 * time.Hour, -3 * time.Hour} {
		cloud, s := nodetest.NewCloud(), nodetest.Store(t)
		tracker := New(s, cloud.Uplink, time.Hour, time.Time{})
		cloud.Connect()
		cloud.Greet(false, ahead)
		stop(t, tracker)
		restarted := New(s, nodetest.NewCloud().Uplink, time.Hour, time.Now())
		outage, _ := restarted.Outage()
		for _, got := range []time.Time{tracker.Now(), restarted.Now(), outage.Reached} {
			if off := time.Until(got).Round(time.Hour); off != ahead {
				t.Errorf("the cluster is %s ahead, and the node takes it for %s", ahead, off)
			}
		}
	}
}
