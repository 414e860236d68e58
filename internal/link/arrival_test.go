package link

import (
	"errors"
	"testing"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

var arrivalStart = time.Unix(1000, 0)

// busyArrival has asked, askEvery after it last knew the link to be quiet.
func busyArrival(t *testing.T) (*arrival, time.Time) {
	a, askedAt := &arrival{told: true}, arrivalStart.Add(askEvery)
	quiet, early := a.onPacket(100, arrivalStart), a.onPacket(quietBurst, arrivalStart.Add(time.Second))
	due, again := a.onPacket(quietBurst, askedAt), a.onPacket(quietBurst, askedAt.Add(time.Second))
	if quiet || early || !due || again || !a.of(7).Equal(arrivalStart) {
		t.Fatalf("it asks %t, %t, %t and %t, and is current at %v", quiet, early, due, again, a.of(7))
	}
	return a, askedAt
}

func TestBusyLinkIsAsCurrentAsTheQuestionLessEachStreamsDelay(t *testing.T) {
	a, askedAt := busyArrival(t)
	if err := a.onDelays([]byte{7, 30, controlStream, 2}); err != nil || askedAt.Sub(a.of(7)) != 30*time.Second || askedAt.Sub(a.of(8)) != 2*time.Second {
		t.Errorf("got %v, %v and %v", err, a.of(7), a.of(8))
	}
}

func TestPacketOnALinkThatIsQuietAgainOutranksALateAnswer(t *testing.T) {
	a, askedAt := busyArrival(t)
	now := askedAt.Add(protocol.HeartbeatInterval)
	a.onPacket(100, now)
	if err := a.onDelays([]byte{7, 30}); err != nil || !a.of(7).Equal(now) {
		t.Errorf("got %v and %v", err, a.of(7))
	}
}

func TestPeerThatNeverAnswersIsNeverAsked(t *testing.T) {
	var a arrival
	if a.onPacket(1<<20, arrivalStart) || !a.of(7).Equal(arrivalStart) {
		t.Errorf("it is %+v", a)
	}
}

func TestDelaysThatAreCutOffOrTooManyAreRefused(t *testing.T) {
	var many []byte
	for stream := range byte(namedDelays + 2) {
		many = append(many, stream+1, 1)
	}
	for _, pairs := range [][]byte{{7}, {0x80}, many} {
		if a, _ := busyArrival(t); !errors.Is(a.onDelays(pairs), errBadPacket) {
			t.Errorf("%v is taken", pairs)
		}
	}
}

func TestPacketThatWasHeldUpShowsNothing(t *testing.T) {
	a := arrival{told: true}
	a.onPacket(10, arrivalStart)
	if asks := a.onPacket(10, arrivalStart.Add(2*protocol.HeartbeatInterval)); !asks || !a.of(7).Equal(arrivalStart) {
		t.Errorf("asking is %v, and the stream is current as of %v", asks, a.of(7))
	}
}
