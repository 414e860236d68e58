package render

import (
	"sync"

	apidiscoveryv2 "k8s.io/api/apidiscovery/v2"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
)

var discoveryScheme = sync.OnceValue(func() *runtime.Scheme {
	scheme := runtime.NewScheme()
	utilruntime.Must(apidiscoveryv2.AddToScheme(scheme))
	return scheme
})

// newObject returns nil for a kind that k8s.io/api does not define.
func newObject(kind schema.GroupVersionKind) runtime.Object {
	scheme := clientscheme.Scheme
	if kind.Group == apidiscoveryv2.GroupName {
		scheme = discoveryScheme()
	}
	object, _ := scheme.New(kind) // nil says it
	return object
}

func hasSchema(kind schema.GroupVersionKind) bool { return clientscheme.Scheme.Recognizes(kind) }
