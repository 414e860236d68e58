package collection

import "github.com/metarelay/metarelay/pkg/protocol"

// field is read from the given paths, or else from the path that is its name.
func field(name string, paths ...string) protocol.Field {
	if len(paths) == 0 {
		paths = []string{name}
	}
	return protocol.Field{Name: name, Paths: paths}
}

func fieldOr(name, absent string, paths ...string) protocol.Field {
	f := field(name, paths...)
	f.Default = absent
	return f
}

func referenceFields(prefix string) []protocol.Field {
	var fields []protocol.Field
	for _, name := range []string{"kind", "namespace", "name", "uid", "apiVersion", "resourceVersion", "fieldPath"} {
		fields = append(fields, field(prefix+"."+name))
	}
	return fields
}

// builtInFields lists what the apiserver can select on, which it does not publish.
// A cluster is asked which of these it knows. Nodes forward any other field.
var builtInFields = map[string][]protocol.Field{
	"pods": {
		field("spec.nodeName"), field("spec.host", "spec.nodeName"), field("spec.restartPolicy"), field("spec.schedulerName"),
		field("spec.serviceAccountName"), fieldOr("spec.hostNetwork", "false"),
		field("status.phase"), field("status.podIP"), field("status.nominatedNodeName"),
		{Name: "status.podIPs"}, // accepted, but always empty
	},
	"nodes":                  {fieldOr("spec.unschedulable", "false")},
	"namespaces":             {field("status.phase")},
	"services":               {field("spec.clusterIP"), field("spec.type")},
	"secrets":                {field("type")},
	"replicationcontrollers": {fieldOr("status.replicas", "0")},
	"replicasets.apps":       {fieldOr("status.replicas", "0")},
	"jobs.batch":             {fieldOr("status.successful", "0", "status.succeeded")},
	"events": append(referenceFields("involvedObject"),
		field("reason"), field("reportingComponent"), field("source", "source.component", "reportingComponent"), field("type")),
	"events.events.k8s.io": append(referenceFields("regarding"),
		field("reason"), field("reportingController"), field("type")),
	"certificatesigningrequests.certificates.k8s.io": {field("spec.signerName")},
	"clustertrustbundles.certificates.k8s.io":        {field("spec.signerName")},
	"podcertificaterequests.certificates.k8s.io":     {field("spec.signerName"), field("spec.podName"), field("spec.nodeName")},
	"resourceslices.resource.k8s.io":                 {field("spec.nodeName"), field("spec.driver"), field("spec.pool.name")},
}
