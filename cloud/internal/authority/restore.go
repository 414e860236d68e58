package authority

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

const putBackEvery = time.Second

var errRecordLost = errors.New("the cluster was restored, and this node's record is being put back")

// lostRecords are the nodes' records that a restore of the cluster has undone, until they are back in it.
type lostRecords struct {
	mu     sync.Mutex
	byName map[string]lostRecord
}

type lostRecord struct {
	// latest is the record from before the restore, and restored the one that the restore left, if any.
	latest, restored *corev1.Secret
}

// undone says whether a record has gone back to before a join or a revocation. A revocation that no join has lifted is never a step back.
func undone(before, after *corev1.Secret) bool {
	switch {
	case before == nil || before.Type != nodeType:
		return false
	case after == nil:
		return true
	case nodeOf(after).Revoked && !bytes.Equal(after.Data[keyRevoked], before.Data[keyLifted]):
		return false
	}
	return versionOf(after) < versionOf(before) && nodeOf(after) != nodeOf(before)
}

func versionOf(secret *corev1.Secret) uint64 {
	if secret == nil {
		return 0
	}
	version, _ := strconv.ParseUint(secret.ResourceVersion, 10, 64) // any other kind compares as equal
	return version
}

func (l *lostRecords) note(before, after map[string]*corev1.Secret) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, secret := range before {
		if _, noted := l.byName[name]; !noted && undone(secret, after[name]) {
			l.byName[name] = lostRecord{secret, after[name]}
		}
	}
}

// get returns nil unless the record is lost.
func (l *lostRecords) get(name string) *corev1.Secret {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.byName[name].latest
}

func (l *lostRecords) all() map[string]lostRecord {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.byName)
}

func (l *lostRecords) forget(name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.byName, name)
}

// latest returns a node's record, or nil. lost says that the cluster has an older one, or none.
func (a *Authority) latest(ctx context.Context, node string) (record *corev1.Secret, lost bool, err error) {
	name := ObjectName(node)
	// The cache comes before the lost records, which are noted before it changes, and before the apiserver, which it trails.
	cached := a.cache.Get(name)
	if record = a.lost.get(name); record != nil {
		return record, true, nil
	}
	if record, err = a.current(ctx, name); err == nil && undone(cached, record) {
		return cached, true, nil
	}
	return record, false, err
}

func (a *Authority) putBackAll(ctx context.Context, recheck func(node string)) {
	for name, record := range a.lost.all() {
		if err := a.putBack(ctx, record); err != nil {
			klog.V(1).InfoS("Cannot put a node's record back yet", "node", nodeOf(record.latest).Name, "cause", err.Error())
			return
		}
		a.lost.forget(name)
		recheck(nodeOf(record.latest).Name)
	}
}

func (a *Authority) putBack(ctx context.Context, record lostRecord) error {
	ctx, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
	defer cancel()
	node := nodeOf(record.latest)
	stored, err := a.current(ctx, record.latest.Name)
	// Another replica may have been quicker, or the operator has decided anew.
	if err != nil || versionOf(stored) != versionOf(record.restored) {
		return err
	}
	if node.Revoked {
		if err := a.DeleteTokens(ctx, func(t Token) bool { return t.Node == node.Name }); err != nil {
			return err
		}
	}
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: record.latest.Name}, Type: nodeType, Data: record.latest.Data}
	if err := a.write(ctx, stored, secret); err != nil {
		return err
	}
	klog.InfoS("Put back a node's record that a restore of the cluster had undone", "node", node.Name, "revoked", node.Revoked)
	return nil
}
