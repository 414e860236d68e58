{{- $inCloudCore := include "metarelay.inCloudCore" . }}
{{- if or $inCloudCore .Values.relay.joinCA }}
# The cloud has this as /etc/metarelay.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-cloud
  namespace: {{ include "metarelay.hostNamespace" . }}
  labels: {{- include "metarelay.labels" (list . "cloud") | nindent 4 }}
data:
  {{- with .Values.relay.joinCA }}
  join-ca.crt: {{ quote . }}
  {{- end }}
  {{- if $inCloudCore }}
  {{- if ne .Release.Name "metarelay" }}
  {{- fail "with kubeedge.enabled, name the release metarelay: CloudCore mounts the ConfigMap metarelay-cloud" }}
  {{- end }}
  {{- if eq .Release.Namespace "kubeedge" }}
  {{- fail "with kubeedge.enabled, give the relay a namespace of its own, such as metarelay-system: it may write every Secret in that" }}
  {{- end }}
  {{- $settings := dict "service-account" (printf "%s/%s-cloud" .Release.Namespace .Release.Name) }}
  {{- range include "metarelay.cloudArgs" . | fromYamlArray }}
  {{- if not (hasPrefix "--" .) }}
  {{- fail (printf "with kubeedge.enabled, write each of cloud.extraArgs as --NAME=VALUE, unlike %q" .) }}
  {{- end }}
  {{- $flag := trimPrefix "--" . | splitn "=" 2 }}
  {{- $_ := set $settings $flag._0 (contains "=" . | ternary $flag._1 "true") }}
  {{- end }}
  cloud.yaml: | {{- toYaml $settings | nindent 4 }}
  {{- end }}
{{- end }}
