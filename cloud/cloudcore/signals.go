package cloudcore

import (
	"os"
	"os/signal"
	"syscall"
	"time"
)

const subscriptionPoll = 10 * time.Millisecond

// takeStopSignals returns SIGTERM and SIGINT, and keeps them from CloudCore, which would exit within milliseconds.
//
// CloudCore subscribes at the end of its start, and has no hook there. It also subscribes to SIGHUP, which ends
// that signal's being ignored. So this ignores SIGHUP, and cancels CloudCore's share in the other two once that has ended.
func takeStopSignals() <-chan os.Signal {
	stops := []os.Signal{syscall.SIGTERM, syscall.SIGINT}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, stops...)
	signal.Ignore(syscall.SIGHUP)
	go func() {
		for signal.Ignored(syscall.SIGHUP) {
			time.Sleep(subscriptionPoll)
		}
		signal.Ignore(stops...)
		signal.Notify(signals, stops...)
	}()
	return signals
}
