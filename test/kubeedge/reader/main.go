// Command reader is a pod's program that knows nothing but in-cluster configuration. It prints what it lists and watches in its namespace.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"sort"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

func main() {
	config, err := rest.InClusterConfig()
	if err != nil {
		log.Fatal(err)
	}
	namespace, err := os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
	if err != nil {
		log.Fatal(err)
	}
	r := reader{kubernetes.NewForConfigOrDie(config), string(namespace)}
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(r.client.CoreV1().RESTClient(), "configmaps", r.namespace, fields.Everything()),
		ObjectType:    &corev1.ConfigMap{}, Handler: cache.ResourceEventHandlerFuncs{},
	})
	go informer.RunWithContext(context.Background())
	for range time.Tick(time.Second) {
		fmt.Printf("report: watched=%d %s\n", len(store.ListKeys()), r.list())
	}
}

type reader struct {
	client    kubernetes.Interface
	namespace string
}

func (r reader) list() string {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	maps, err := r.client.CoreV1().ConfigMaps(r.namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err.Error()
	}
	slices, err := r.client.DiscoveryV1().EndpointSlices(r.namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err.Error()
	}
	var nodes []string
	for _, slice := range slices.Items {
		for _, endpoint := range slice.Endpoints {
			nodes = append(nodes, *endpoint.NodeName)
		}
	}
	sort.Strings(nodes)
	return fmt.Sprintf("listed=%d endpoints=%v", len(maps.Items), nodes)
}
