package pods

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// Before Kubernetes 1.35, a kubelet that starts calls each container with a probe unready until it has probed it.
// A site may have no other replica. So a pod that was ready, and whose containers still run, stays so for that long.
// A report of "ready" does not end that time: it may come before the first probe, and each container has its own.

// startTime is what a kubelet may take to begin probing. longestGrace bounds the wait for a probe that is seldom made.
const startTime, longestGrace = 10 * time.Second, time.Minute

// grace is a pod's time for that.
type grace struct {
	running []string
	timer   *time.Timer
}

// GraceOf returns how long after its start a kubelet may call a sound pod unready. It is 0 for a pod without probes.
func GraceOf(pod *corev1.Pod) (longest time.Duration) {
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		longest = max(longest, timeToPass(container.StartupProbe)+timeToPass(container.ReadinessProbe))
	}
	if longest == 0 {
		return 0
	}
	return min(startTime+longest, longestGrace)
}

func timeToPass(probe *corev1.Probe) time.Duration {
	if probe == nil {
		return 0
	}
	seconds := int64(probe.PeriodSeconds)*int64(max(probe.SuccessThreshold, 1)) + int64(probe.TimeoutSeconds)
	return time.Duration(min(seconds, int64(longestGrace.Seconds()))) * time.Second
}

// KubeletListed hears that the kubelet has listed its pods, as it does when it starts.
func (t *Table) KubeletListed() {
	t.Loaded()
	t.mu.Lock()
	defer t.mu.Unlock()
	for uid, cluster := range t.cluster {
		if pod := t.reports[uid].over(cluster); pod.Ready && pod.grace > 0 {
			t.endGrace(uid)
			g := &grace{running: pod.Running}
			g.timer = time.AfterFunc(pod.grace, func() { t.expire(uid, g) })
			t.graces[uid] = g
		}
	}
}

func (t *Table) expire(uid string, g *grace) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.graces[uid] == g {
		t.endGrace(uid)
		t.publish()
	}
}

// endGrace needs mu held.
func (t *Table) endGrace(uid string) {
	if g := t.graces[uid]; g != nil {
		g.timer.Stop()
		delete(t.graces, uid)
	}
}

// excuses says that a pod may be unready only for want of a probe. g may be nil.
func (g *grace) excuses(pod *Pod) bool {
	return g != nil && !pod.Ready && !pod.Terminating && slices.Equal(pod.Running, g.running)
}
