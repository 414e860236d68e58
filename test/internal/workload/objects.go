package workload

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
)

// Word returns random text of the kind that Kubernetes puts in generated names.
func Word(random *rand.Rand, length int) string {
	return pick(random, "bcdfghjklmnpqrstvwxz2456789", length)
}

// Noise returns text that hardly compresses.
func Noise(random *rand.Rand, length int) string {
	return pick(random, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/", length)
}

func pick(random *rand.Rand, alphabet string, length int) string {
	text := make([]byte, length)
	for i := range text {
		text[i] = alphabet[random.IntN(len(alphabet))]
	}
	return string(text)
}

func uid(random *rand.Rand) string {
	h := pick(random, "0123456789abcdef", 32)
	return h[:8] + "-" + h[8:12] + "-" + h[12:16] + "-" + h[16:20] + "-" + h[20:]
}

// Pod returns a Deployment's pod, one of fifty replicas. With its managedFields it is about 3 kB.
func Pod(random *rand.Rand, i int) string {
	// What a Deployment's pods share comes from a source of its own.
	shared := rand.New(rand.NewPCG(uint64(i/50), 1))
	app, hash := Word(shared, 8), Word(shared, 10)
	return fmt.Sprintf(`{"metadata":{"name":"%[1]s-%[2]s-%[3]s","generateName":"%[1]s-%[2]s-","labels":{"app":%[1]q,"pod-template-hash":%[2]q,"tier":"backend"},
	"annotations":{"prometheus.io/scrape":"true","example.com/request":%[4]q},
	"ownerReferences":[{"apiVersion":"apps/v1","kind":"ReplicaSet","name":"%[1]s-%[2]s","uid":%[5]q,"controller":true,"blockOwnerDeletion":true}]},
	"spec":{"nodeName":"node-%[6]d","containers":[{"name":"app","image":"registry.example.com/shop/%[1]s:1.%[7]d.0","ports":[{"name":"http","containerPort":8080}],
	"env":[{"name":"LOG_LEVEL","value":"info"},{"name":"INSTANCE","value":%[8]q}],
	"resources":{"requests":{"cpu":"100m","memory":"128Mi"},"limits":{"memory":"256Mi"}},
	"readinessProbe":{"httpGet":{"path":"/ready","port":8080}}}]}}`,
		app, hash, Word(random, 5)+fmt.Sprint(i), uid(random), uid(shared), random.IntN(200), shared.IntN(40), Word(random, 12))
}

var podPlace = regexp.MustCompile(`(?s)^\{"metadata":\{"name":"[^"]*"(.*"spec":\{)"nodeName":"[^"]*"`)

// MountingPod is Pod on a node, with a Secret and a ConfigMap of its own name for volumes.
func MountingPod(random *rand.Rand, name, node string) string {
	return podPlace.ReplaceAllString(Pod(random, random.IntN(2000)), fmt.Sprintf(`{"metadata":{"name":%q${1}"nodeName":%q,
	"volumes":[{"name":"key","secret":{"secretName":%[1]q}},{"name":"settings","configMap":{"name":%[1]q}}]`, name, node))
}

// Service returns a Service with a random name.
func Service(random *rand.Rand, i int) string {
	return fmt.Sprintf(`{"metadata":{"name":"s%d-%s","labels":{"app":%[2]q,"release":"one"}},
	"spec":{"clusterIP":"None","selector":{"app":%[2]q},"ports":[{"name":"http","port":80,"targetPort":8080}]}}`, i, Word(random, 8))
}

// Endpoint returns one endpoint of an EndpointSlice.
func Endpoint(random *rand.Rand, namespace string) string {
	return fmt.Sprintf(`{"addresses":["10.%d.%d.%d"],"conditions":{"ready":true},"nodeName":"node-%d","targetRef":{"kind":"Pod","namespace":%q,"name":"web-%s"}}`,
		random.IntN(256), random.IntN(256), 1+random.IntN(254), random.IntN(200), namespace, Word(random, 10)+"-"+Word(random, 5))
}

// EndpointSlice returns an EndpointSlice with a hundred endpoints.
func EndpointSlice(random *rand.Rand, namespace, name string) string {
	endpoints := make([]string, 100)
	for i := range endpoints {
		endpoints[i] = Endpoint(random, namespace)
	}
	return fmt.Sprintf(`{"metadata":{"name":%q,"labels":{"kubernetes.io/service-name":"web"}},"addressType":"IPv4","ports":[{"name":"http","port":8080}],"endpoints":[%s]}`,
		name, strings.Join(endpoints, ","))
}
