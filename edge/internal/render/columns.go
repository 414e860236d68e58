package render

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

const none = "<none>"

func text(name string, fill func(gjson.Result) string) column {
	return column{metav1.TableColumnDefinition{Name: name, Type: "string"}, func(o gjson.Result) cell { return fill(o) }}
}

func count(name, at string) column {
	return column{metav1.TableColumnDefinition{Name: name, Type: "string"}, func(o gjson.Result) cell { return o.Get(at).Int() }}
}

// wide is a column that only `-o wide` shows.
func wide(name string, fill func(gjson.Result) string) column {
	c := text(name, fill)
	c.Priority = 1
	return c
}

func path(at string) func(gjson.Result) string {
	return func(o gjson.Result) string { return o.Get(at).String() }
}

// joined lists the values at a path, or says that there are none.
func joined(at string) func(gjson.Result) string {
	return func(o gjson.Result) string { return cmp.Or(strings.Join(stringsAt(o, at), ","), none) }
}

func stringsAt(o gjson.Result, at string) (values []string) {
	for _, value := range o.Get(at).Array() {
		values = append(values, value.String())
	}
	return values
}

var age = func() column {
	c := text("Age", func(o gjson.Result) string { return since(o.Get("metadata.creationTimestamp").Str, "<unknown>") })
	c.Description = metav1.ObjectMeta{}.SwaggerDoc()["creationTimestamp"]
	return c
}()

// builtInColumns follow the name. They are for when the apiserver cannot be asked.
var builtInColumns = map[string][]column{
	"pods": {
		text("Ready", podReady), text("Status", podStatus), text("Restarts", podRestarts), age,
		wide("IP", joined("status.podIP")), wide("Node", joined("spec.nodeName")),
	},
	"nodes": {
		text("Status", nodeStatus), text("Roles", nodeRoles), age, text("Version", path("status.nodeInfo.kubeletVersion")),
		wide("Internal-IP", joined(`status.addresses.#(type=="InternalIP").address`)),
		wide("External-IP", joined(`status.addresses.#(type=="ExternalIP").address`)),
	},
	"services": {
		text("Type", path("spec.type")), text("Cluster-IP", joined("spec.clusterIP")), text("External-IP", serviceExternalIP),
		text("Port(s)", servicePorts), age, wide("Selector", serviceSelector),
	},
	"deployments.apps": {
		text("Ready", func(o gjson.Result) string {
			return fmt.Sprintf("%d/%d", o.Get("status.readyReplicas").Int(), o.Get("spec.replicas").Int())
		}),
		count("Up-to-date", "status.updatedReplicas"), count("Available", "status.availableReplicas"), age,
		wide("Containers", joined("spec.template.spec.containers.#.name")), wide("Images", joined("spec.template.spec.containers.#.image")),
	},
}

// lasting returns the statuses of the containers that run for the pod's whole life: the main ones and the sidecars.
func lasting(pod gjson.Result) (statuses []gjson.Result, total int) {
	sidecars := stringsAt(pod, `spec.initContainers.#(restartPolicy=="Always")#.name`)
	for _, status := range pod.Get("status.initContainerStatuses").Array() {
		if slices.Contains(sidecars, status.Get("name").Str) {
			statuses = append(statuses, status)
		}
	}
	return append(statuses, pod.Get("status.containerStatuses").Array()...), len(sidecars) + len(pod.Get("spec.containers").Array())
}

func podReady(pod gjson.Result) string {
	statuses, total := lasting(pod)
	ready := 0
	for _, status := range statuses {
		if status.Get("ready").Bool() && status.Get("state.running").Exists() {
			ready++
		}
	}
	return fmt.Sprintf("%d/%d", ready, total)
}

// trouble is why a container is not running, or "".
func trouble(status gjson.Result) string {
	ended := status.Get("state.terminated")
	switch {
	case !ended.Exists() || ended.Get("reason").Exists():
		return cmp.Or(status.Get("state.waiting.reason").Str, ended.Get("reason").Str)
	case ended.Get("signal").Int() != 0:
		return "Signal:" + ended.Get("signal").String()
	}
	return "ExitCode:" + ended.Get("exitCode").String()
}

func podStatus(pod gjson.Result) string {
	phase := pod.Get("status.phase").Str
	if pod.Get("metadata.deletionTimestamp").Exists() && phase != "Succeeded" && phase != "Failed" {
		return "Terminating"
	}
	if pod.Get(`status.conditions.#(type=="Initialized").status`).Str != "True" {
		for i, status := range pod.Get("status.initContainerStatuses").Array() {
			if status.Get("state.terminated.exitCode").Raw == "0" || status.Get("started").Bool() && status.Get("ready").Bool() {
				continue
			}
			if reason := trouble(status); reason != "" && reason != "PodInitializing" {
				return "Init:" + reason
			}
			return fmt.Sprintf("Init:%d/%d", i, len(pod.Get("spec.initContainers").Array()))
		}
	}
	running := pod.Get("status.containerStatuses.#(ready==true)").Exists()
	for _, status := range pod.Get("status.containerStatuses").Array() {
		if reason := trouble(status); reason != "" && (reason != "Completed" || !running) {
			return reason
		}
	}
	return cmp.Or(pod.Get(`status.conditions.#(reason=="SchedulingGated").reason`).Str, pod.Get("status.reason").Str, phase)
}

func podRestarts(pod gjson.Result) string {
	statuses, _ := lasting(pod)
	var restarts int64
	var last string
	for _, status := range statuses {
		restarts += status.Get("restartCount").Int()
		last = max(last, status.Get("lastState.terminated.finishedAt").Str)
	}
	if restarts == 0 || last == "" {
		return fmt.Sprint(restarts)
	}
	return fmt.Sprintf("%d (%s ago)", restarts, since(last, "<unknown>"))
}

func nodeStatus(node gjson.Result) string {
	status := "NotReady"
	switch node.Get(`status.conditions.#(type=="Ready").status`).Str {
	case "True":
		status = "Ready"
	case "":
		status = "Unknown"
	}
	if node.Get("spec.unschedulable").Bool() {
		status += ",SchedulingDisabled"
	}
	return status
}

func nodeRoles(node gjson.Result) string {
	roles := map[string]bool{}
	for label, value := range node.Get("metadata.labels").Map() {
		if role, ok := strings.CutPrefix(label, "node-role.kubernetes.io/"); ok {
			roles[role] = true
		} else if label == "kubernetes.io/role" && value.Str != "" {
			roles[value.Str] = true
		}
	}
	return cmp.Or(strings.Join(slices.Sorted(maps.Keys(roles)), ","), none)
}

func serviceExternalIP(service gjson.Result) string {
	switch service.Get("spec.type").Str {
	case "ExternalName":
		return service.Get("spec.externalName").Str
	case "LoadBalancer":
		var addresses []string
		for _, ingress := range service.Get("status.loadBalancer.ingress").Array() {
			addresses = append(addresses, cmp.Or(ingress.Get("ip").Str, ingress.Get("hostname").Str))
		}
		slices.Sort(addresses)
		return cmp.Or(strings.Join(append(addresses, stringsAt(service, "spec.externalIPs")...), ","), "<pending>")
	}
	return joined("spec.externalIPs")(service)
}

func servicePorts(service gjson.Result) string {
	var ports []string
	for _, port := range service.Get("spec.ports").Array() {
		number := port.Get("port").String()
		if nodePort := port.Get("nodePort"); nodePort.Exists() {
			number += ":" + nodePort.String()
		}
		ports = append(ports, number+"/"+port.Get("protocol").Str)
	}
	return cmp.Or(strings.Join(ports, ","), none)
}

func serviceSelector(service gjson.Result) string {
	selector := map[string]string{}
	for key, value := range service.Get("spec.selector").Map() {
		selector[key] = value.Str
	}
	return labels.FormatLabels(selector)
}
