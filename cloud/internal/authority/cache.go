package authority

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
	if err := cluster.Follow(ctx, a.cache, changed); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

// Synced returns an error until the cache is filled. Without it, a revocation would go unnoticed.
func (a *Authority) Synced() error {
	if a.cache.HasSynced() {
		return nil
	}
	return fmt.Errorf("the Secrets in %s have not been read yet: that takes permission to list and watch them", a.options.Namespace)
}

// cached returns nil for a Secret that the cache does not have.
func (a *Authority) cached(name string) *corev1.Secret {
	return cluster.Cached[*corev1.Secret](a.cache, a.options.Namespace, name)
}

// current returns nil for a Secret that does not exist.
func (a *Authority) current(ctx context.Context, name string) (*corev1.Secret, error) {
	secret, err := a.secrets.Get(cluster.Quiet(ctx), name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return secret, err
}

// list reads from the cache where there is one, as there is not in a command.
func (a *Authority) list(ctx context.Context, kind corev1.SecretType) (secrets []*corev1.Secret, err error) {
	if a.cache.HasSynced() {
		for _, object := range a.cache.GetStore().List() {
			if secret, ok := object.(*corev1.Secret); ok && secret.Type == kind {
				secrets = append(secrets, secret)
			}
		}
		return secrets, nil
	}
	list, err := a.secrets.List(cluster.Quiet(ctx), metav1.ListOptions{FieldSelector: "type=" + string(kind)})
	if err != nil {
		return nil, err
	}
	for i := range list.Items {
		secrets = append(secrets, &list.Items[i])
	}
	return secrets, nil
}
