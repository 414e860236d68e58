{{- /* RBAC cannot confine a patch to some fields. These policies do, for the cloud's account alone. */}}

{{- /* The start of a policy on one resource's updates. Takes (list $ group resource). */}}
{{- define "metarelay.policy" }}
{{- $release := (first .).Release }}
{{- $name := printf "%s-%s-cloud-%s" $release.Namespace $release.Name (last .) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [{{ index . 1 | quote }}], apiVersions: [v1], operations: [UPDATE], resources: [{{ last . }}]}
  matchConditions:
    - name: by-the-cloud
      expression: request.userInfo.username == 'system:serviceaccount:{{ $release.Namespace }}:{{ $release.Name }}-cloud'
{{- end }}

{{- /* CEL: a map in the object, or with "" the object, is as it was, but for some keys. Takes (list "metadata.?labels" "'a', 'b'"). */}}
{{- define "metarelay.sameBut" -}}
{{- $path := empty (first .) | ternary "" (printf ".?%s.orValue({})" (first .)) }}
{{- $new := print "dyn(object)" $path }}
{{- $old := print "dyn(oldObject)" $path -}}
[{{ $new }}, {{ $old }}].all(side, side.all(key, key in [{{ last . }}] || {{ $new }}[?key] == {{ $old }}[?key]))
{{- end }}

{{- if include "metarelay.on" .Values.relay.autonomy }}
{{- include "metarelay.policy" (list . "" "pods") }}
  variables:
    - name: outages
      expression: "['node.kubernetes.io/not-ready', 'node.kubernetes.io/unreachable']"
  validations:
    - message: metarelay-cloud may change nothing in a pod's spec but its tolerations
      expression: {{ include "metarelay.sameBut" (list "spec" "'tolerations'") | quote }}
    - message: metarelay-cloud may change no toleration but those of a node that is unreachable or not ready
      expression: >-
        object.spec.?tolerations.orValue([]).filter(t, !(t.?key.orValue('') in variables.outages)) ==
        oldObject.spec.?tolerations.orValue([]).filter(t, !(t.?key.orValue('') in variables.outages))
    - message: metarelay-cloud may change nothing in a pod's metadata but its annotations
      expression: {{ include "metarelay.sameBut" (list "metadata" "'annotations', 'generation', 'managedFields'") | quote }}
    - message: metarelay-cloud may change no annotation of a pod but metarelay.io/toleration-seconds
      expression: {{ include "metarelay.sameBut" (list "metadata.?annotations" "'metarelay.io/toleration-seconds'") | quote }}
{{- end }}

{{- if include "metarelay.on" .Values.relay.nodeLabels }}
{{- include "metarelay.policy" (list . "" "nodes") }}
  variables:
    - name: label
      expression: "'node-restriction.kubernetes.io/metarelay-edge'"
  validations:
    - message: metarelay-cloud may change nothing in a Node's spec
      expression: object.?spec == oldObject.?spec
    - message: metarelay-cloud may change nothing in a Node's metadata but its labels
      expression: {{ include "metarelay.sameBut" (list "metadata" "'labels', 'managedFields'") | quote }}
    - message: metarelay-cloud may change no label of a Node but node-restriction.kubernetes.io/metarelay-edge
      expression: {{ include "metarelay.sameBut" (list "metadata.?labels" "variables.label") | quote }}
    - message: metarelay-cloud may only add its label to a Node, with the value true
      expression: object.metadata.?labels[?variables.label].orValue('') == oldObject.metadata.?labels[?variables.label].orValue('true')
{{- end }}

{{- range $group, $resource := dict "" "endpoints" "discovery.k8s.io" "endpointslices" }}
{{- include "metarelay.policy" (list $ $group $resource) }}
  validations:
    - message: metarelay-cloud may change nothing in {{ $resource }} but their metadata
      expression: {{ include "metarelay.sameBut" (list "" "'metadata'") | quote }}
    - message: metarelay-cloud may change nothing in the metadata of {{ $resource }} but their annotations
      expression: {{ include "metarelay.sameBut" (list "metadata" "'annotations', 'managedFields'") | quote }}
    - message: metarelay-cloud may change no annotation of {{ $resource }} but metarelay.io/sites
      expression: {{ include "metarelay.sameBut" (list "metadata.?annotations" "'metarelay.io/sites'") | quote }}
{{- end }}
