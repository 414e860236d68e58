package authority

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Run follows the relay's Secrets until ctx ends. It calls recheck with the name
// of a node whose standing may have changed, or with "" if everyone's may have.
func (a *Authority) Run(ctx context.Context, recheck func(node string)) error {
	changed := func(secret *corev1.Secret) {
		switch {
		case secret.Type == nodeType:
			recheck(nodeOf(secret).Name)
			a.notifyOfJoin()
		case secret.Name == caSecret:
			before := a.ca.Load().cert
			if err := a.adopt(secret); err != nil {
				klog.ErrorS(err, "Keeping the CA that is in use")
			} else if protocol.Pin(before) != protocol.Pin(a.ca.Load().cert) {
				klog.InfoS("The CA was replaced; every node must join again")
				recheck("")
			}
		}
	}
	var jobs sync.WaitGroup
	jobs.Go(func() { a.cache.Run(ctx, cluster.Handlers[*corev1.Secret]{Changed: changed, Relisted: a.lost.note}) })
	jobs.Go(func() { a.pollWhileBroken(ctx, recheck) })
	wait.UntilWithContext(ctx, func(ctx context.Context) { a.putBackAll(ctx, recheck) }, putBackEvery)
	jobs.Wait()
	return nil
}

// Synced returns an error for as long as a revocation would go unnoticed.
func (a *Authority) Synced() error {
	if a.cache.HasSynced() || a.cache.Broken() {
		return nil
	}
	return fmt.Errorf("the Secrets in %s have not been read yet: that takes permission to list and watch them", a.options.Namespace)
}

// current returns nil for a Secret that does not exist.
func (a *Authority) current(ctx context.Context, name string) (*corev1.Secret, error) {
	secret, err := a.secrets.Get(cluster.Quiet(ctx), name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return secret, err
}

// write puts a Secret in the place of one that was read, or of none. It fails if that has changed since.
func (a *Authority) write(ctx context.Context, read, secret *corev1.Secret) (err error) {
	if read == nil {
		_, err = a.secrets.Create(cluster.Quiet(ctx), secret, metav1.CreateOptions{})
		return err
	}
	secret.ResourceVersion = read.ResourceVersion
	_, err = a.secrets.Update(cluster.Quiet(ctx), secret, metav1.UpdateOptions{})
	return err
}

// list reads from the cache where there is one, as there is not in a command.
func (a *Authority) list(ctx context.Context, kind corev1.SecretType) ([]*corev1.Secret, error) {
	secrets := a.cache.List()
	if !a.cache.HasSynced() {
		listed, _, err := cluster.ListAll[*corev1.Secret](cluster.Quiet(ctx), a.secrets)
		if err != nil {
			return nil, err
		}
		for _, name := range slices.Sorted(maps.Keys(listed)) {
			secrets = append(secrets, listed[name])
		}
	}
	return slices.DeleteFunc(secrets, func(secret *corev1.Secret) bool { return secret.Type != kind }), nil
}
