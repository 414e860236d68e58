{{- define "metarelay.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The labels of one side. Takes (list $ "cloud"). */}}
{{- define "metarelay.labels" -}}
app.kubernetes.io/name: metarelay
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Not empty unless a value is false. After --reuse-values, one that an earlier chart lacked is absent. */}}
{{- define "metarelay.on" -}}
{{- if ne (toString .) "false" }}on{{ end }}
{{- end }}

{{/* Binds a role of the same name to the cloud. Takes (list $ "Role" name). */}}
{{- define "metarelay.binding" -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 1 }}
  name: {{ index . 2 }}
subjects:
  - kind: ServiceAccount
    name: {{ (first .).Release.Name }}-cloud
    namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* The rules for what is relayed. None has a wildcard get, which would reach subresources such as nodes/proxy. */}}
{{- define "metarelay.dataRules" -}}
{{- range .Values.relay.resources }}
{{- $parts := splitList "." . }}
- apiGroups: [{{ rest $parts | join "." | quote }}]
  resources: [{{ first $parts | quote }}]
  verbs: [list, watch]
{{- else }}
- apiGroups: ["*"]
  resources: ["*"]
  verbs: [list, watch]
{{- end }}
# A caller's rights end with the objects that its token is bound to.
- apiGroups: [""]
  resources: [pods, serviceaccounts{{ if or (not .Values.relay.resources) (has "secrets" .Values.relay.resources) }}, secrets{{ end }}]
  verbs: [get, list, watch]
# A Service may be confined to a site.
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
# An annotation gives its endpoints a new version when the sites change. Admission policies confine the cloud to that.
- apiGroups: [""]
  resources: [endpoints]
  verbs: [patch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [patch]
{{- if include "metarelay.on" .Values.relay.autonomy }}
# An admission policy confines this to two tolerations.
- apiGroups: [""]
  resources: [pods]
  verbs: [patch]
{{- end }}
# Rights are checked again when these change.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [list, watch]
{{- end }}

{{/* Excludes by name the Nodes of edges that no cloud has labelled yet, as in an upgrade from a release that labelled none. */}}
{{- define "metarelay.unlabelledEdges" -}}
{{- $joined := dict }}
{{- range (lookup "v1" "Secret" .Release.Namespace "").items }}
{{- if eq .type "metarelay.io/node" }}
{{- $_ := set $joined (dig "data" "node" "" . | b64dec) true }}
{{- end }}
{{- end }}
{{- if $joined }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- if and (hasKey $joined .metadata.name) (not (hasKey $labels "node-restriction.kubernetes.io/metarelay-edge")) (not (hasKey $labels "node-role.kubernetes.io/edge")) }}
- {key: metadata.name, operator: NotIn, values: [{{ .metadata.name | quote }}]}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Not empty if the relay runs in KubeEdge's CloudCore. After --reuse-values, there may be no such values. */}}
{{- define "metarelay.inCloudCore" -}}
{{- if (.Values.kubeedge).enabled }}yes{{ end }}
{{- end }}

{{/* The namespace of the pods that the relay runs in. */}}
{{- define "metarelay.hostNamespace" -}}
{{- include "metarelay.inCloudCore" . | empty | ternary .Release.Namespace "kubeedge" | quote }}
{{- end }}

{{/* The cloud's flags, as a list. */}}
{{- define "metarelay.cloudArgs" -}}
{{- $off := list }}
{{- if not .Values.relay.servingCertificates }}
{{- $off = append $off "serving-certificates" }}
{{- end }}
{{- range $controller, $value := dict "autonomy" .Values.relay.autonomy "node-labels" .Values.relay.nodeLabels "edge-upgrades" .Values.relay.edgeUpgrades }}
{{- if not (include "metarelay.on" $value) }}
{{- $off = append $off $controller }}
{{- end }}
{{- end -}}
- --system-namespace={{ .Release.Namespace }}
- --admin-listen=:10011
{{- with .Values.relay.namespaces }}
- --namespaces={{ join "," . }}
{{- end }}
{{- with .Values.relay.resources }}
- --resources={{ join "," . }}
{{- end }}
{{- with .Values.relay.aggregatedGroups }}
- --relay-aggregated-groups={{ join "," . }}
{{- end }}
{{- if .Values.relay.reviewEachPod }}
- --review-each-pod
{{- end }}
{{- with .Values.relay.servingSigner }}
- --serving-signer={{ . }}
{{- end }}
{{- if .Values.relay.servingOmitLoopback }}
- --serving-omit-loopback
{{- end }}
{{- if .Values.relay.joinCA }}
- --join-ca-file=/etc/metarelay/join-ca.crt
{{- end }}
{{- with $off }}
- --controllers=*,-{{ join ",-" . }}
{{- end }}
{{- range .Values.cloud.extraArgs }}
- {{ . | quote }}
{{- end }}
{{- end }}
