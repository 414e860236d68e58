{{- $name := printf "%s-cloud" .Release.Name }}
{{- $unique := printf "%s-%s" .Release.Namespace $name }}
{{- $signers := list }}
{{- if .Values.relay.servingCertificates }}
{{- $signers = append $signers (.Values.relay.servingSigner | default "kubernetes.io/kubelet-serving") }}
{{- end }}
{{- if and (include "metarelay.on" .Values.relay.kubelets) (not .Values.relay.namespaces) }}
{{- $signers = append $signers "kubernetes.io/kube-apiserver-client-kubelet" }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "metarelay.labels" (list . "cloud") | nindent 4 }}
---
# The relay's own state: its CA, tokens and nodes, and its Leases.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, patch, delete]
  # Nodes get new serving certificates when the cluster's CA changes.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kube-root-ca.crt]
    verbs: [list]
  {{- if include "metarelay.on" .Values.relay.edgeUpgrades }}
  - apiGroups: [apps]
    resources: [daemonsets, controllerrevisions]
    verbs: [list, watch]
  {{- end }}
  {{- if or (include "metarelay.on" .Values.relay.nodeLabels) (and (include "metarelay.on" .Values.relay.edgeUpgrades) .Values.edge.enabled) }}
  # The cloud replaces its own replicas on edge nodes, and the edge's outdated pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
{{ include "metarelay.binding" (list . "Role" $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $unique }}
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles, clusterrolebindings]
    verbs: [list, watch]
  # A joining node must not take an existing Node's name. Sites and autonomy are set on Nodes.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  {{- if include "metarelay.on" .Values.relay.nodeLabels }}
  # An admission policy confines this to adding one label.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
  {{- if include "metarelay.on" .Values.relay.autonomy }}
  # A Node whose annotation cannot be read gets an Event.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
  # Printer columns and selectable fields.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get]
  # Aggregated APIs are forwarded.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [list]
  - nonResourceURLs: [/readyz, /readyz/informer-sync, /openid/v1/jwks, /.well-known/openid-configuration]
    verbs: [get]
  {{- if $signers }}
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [get, create, delete]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval]
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: {{ toJson $signers }}
    verbs: [approve]
  {{- end }}
  {{- with .Values.relay.impersonateNodes }}
  - apiGroups: [""]
    resources: [users]
    {{- if not (has "*" .) }}
    resourceNames:
      {{- range . }}
      - {{ printf "system:node:%v" . | quote }}
      {{- end }}
    {{- end }}
    verbs: [impersonate]
  - apiGroups: [""]
    resources: [groups]
    resourceNames: ["system:nodes", "system:authenticated"]
    verbs: [impersonate]
  {{- end }}
  {{- if not .Values.relay.namespaces }}
  {{- include "metarelay.dataRules" . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $unique }}
{{ include "metarelay.binding" (list . "ClusterRole" $unique) }}
{{- range .Values.relay.namespaces | uniq }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $unique }}
  namespace: {{ . | quote }}
rules: {{- include "metarelay.dataRules" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $unique }}
  namespace: {{ . | quote }}
{{ include "metarelay.binding" (list $ "Role" $unique) }}
{{- end }}
