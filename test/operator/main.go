// Command operator is an ordinary controller-runtime operator with leader
// election. It copies each object's spec.color to its status. It is a module of
// its own, so that the product does not depend on controller-runtime.
package main

import (
	"context"
	"flag"
	"log"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	logging "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

func main() {
	group, namespace := flag.String("group", "", "API group of the kind IoTMouse"), flag.String("namespace", "", "namespace of the Lease")
	flag.Parse()
	logging.SetLogger(klog.Background())
	if err := run(schema.GroupVersionKind{Group: *group, Version: "v1", Kind: "IoTMouse"}, *namespace); err != nil {
		log.Fatal(err)
	}
}

func run(kind schema.GroupVersionKind, namespace string) error {
	mgr, err := manager.New(config.GetConfigOrDie(), manager.Options{
		LeaderElection: true, LeaderElectionID: "mice", LeaderElectionNamespace: namespace,
		// A lease cannot be renewed offline, so it must outlast the outages that its holder is to survive.
		LeaseDuration: new(2 * time.Minute), RenewDeadline: new(time.Minute), RetryPeriod: new(200 * time.Millisecond),
		Metrics: server.Options{BindAddress: "0"}, Client: client.Options{Cache: &client.CacheOptions{Unstructured: true}},
	})
	if err != nil {
		return err
	}
	newMouse := func() *unstructured.Unstructured {
		mouse := &unstructured.Unstructured{}
		mouse.SetGroupVersionKind(kind)
		return mouse
	}
	err = builder.ControllerManagedBy(mgr).For(newMouse()).Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		mouse := newMouse()
		if err := mgr.GetClient().Get(ctx, request.NamespacedName, mouse); err != nil {
			return reconcile.Result{}, client.IgnoreNotFound(err)
		}
		color, _, err := unstructured.NestedString(mouse.Object, "spec", "color")
		if err == nil {
			err = unstructured.SetNestedField(mouse.Object, color, "status", "color")
		}
		if err == nil {
			err = mgr.GetClient().Status().Update(ctx, mouse)
		}
		return reconcile.Result{}, err
	}))
	if err != nil {
		return err
	}
	return mgr.Start(signals.SetupSignalHandler())
}
