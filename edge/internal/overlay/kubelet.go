package overlay

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/edge/internal/pods"
)

// The rules for the kubelet decide what a container starts with.

const (
	rootsConfigMap = "kube-root-ca.crt"
	// proxyConfigMap is kubeadm's, in kube-system. Its kubeconfig names the apiserver's own address.
	proxyConfigMap = "kube-proxy"
)

// leadServiceHere gives containers the edge's address in their variables. In a cluster of IPv6 they could not reach that.
func (n Node) leadServiceHere(_ *facts, service []byte) []byte {
	if keyOf(service) != apiserverService || strings.Contains(gjson.GetBytes(service, "spec.clusterIP").Str, ":") {
		return nil
	}
	service = set(service, "spec.clusterIP", n.Address.Addr())
	service = set(service, "spec.clusterIPs", []string{n.Address.Addr().String()})
	return set(service, "spec.ports.0.port", n.Address.Port())
}

var serverLine = regexp.MustCompile(`(?m)^(\s*server:[ \t]*)\S.*$`)

func (n Node) changeConfigMap(_ *facts, configMap []byte) []byte {
	const roots, kubeconfig = `data.ca\.crt`, `data.kubeconfig\.conf`
	switch key := keyOf(configMap); {
	case strings.HasSuffix(key, "/"+rootsConfigMap):
		cluster := strings.TrimRight(gjson.GetBytes(configMap, roots).Str, "\n")
		return set(configMap, roots, cluster+"\n"+string(n.CA))
	case key == "kube-system/"+proxyConfigMap:
		// With another CA than the pod's own, kube-proxy would not trust the edge.
		if text := gjson.GetBytes(configMap, kubeconfig).Str; strings.Contains(text, "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt") {
			return set(configMap, kubeconfig, serverLine.ReplaceAllString(text, "${1}https://"+n.Address.String()))
		}
	}
	return nil
}

// keepOptedOutAway gives such a pod's containers the variables that they would have without the edge. Their own come later, and so win.
func keepOptedOutAway(f *facts, pod []byte) []byte {
	if gjson.GetBytes(pod, "metadata.labels."+gjson.Escape(pods.OptOutLabel)).Str != "false" || !f.apiserver.IsValid() {
		return nil
	}
	port := strconv.Itoa(int(f.apiserver.Port()))
	variables := fmt.Sprintf(`{"name":"KUBERNETES_SERVICE_HOST","value":%q},{"name":"KUBERNETES_SERVICE_PORT","value":%[2]q},`+
		`{"name":"KUBERNETES_SERVICE_PORT_HTTPS","value":%[2]q},{"name":"KUBERNETES_PORT","value":"tcp://%[3]s"}`, f.apiserver.Addr(), port, f.apiserver)
	for _, kind := range []string{"initContainers", "containers", "ephemeralContainers"} {
		for i, container := range gjson.GetBytes(pod, "spec."+kind).Array() {
			all := []string{variables}
			for _, own := range container.Get("env").Array() {
				all = append(all, own.Raw)
			}
			pod = setRaw(pod, fmt.Sprintf("spec.%s.%d.env", kind, i), []byte("["+strings.Join(all, ",")+"]"))
		}
	}
	return pod
}
