{{- $settings := dict }}
{{- if include "metarelay.inCloudCore" . }}
{{- if ne .Release.Name "metarelay" }}
{{- fail "with kubeedge.enabled, name the release metarelay: CloudCore mounts the ConfigMap metarelay-cloud" }}
{{- end }}
{{- if eq .Release.Namespace "kubeedge" }}
{{- fail "with kubeedge.enabled, give the relay a namespace of its own, such as metarelay-system: it may write every Secret in that" }}
{{- end }}
{{- $_ := set $settings "service-account" (printf "%s/%s-cloud" .Release.Namespace .Release.Name) }}
{{- end }}
{{- if contains "PRIVATE KEY" (.Values.relay.joinCA | default "") }}
{{- fail "relay.joinCA has a private key, which would be stored in a ConfigMap: give it only the certificate" }}
{{- end }}

{{- /* The flags become keys. As on a command line, a value may follow its flag, and a list may be given in parts. */}}
{{- $args := include "metarelay.cloudArgs" . | fromYamlArray }}
{{- range $i, $arg := $args }}
{{- if hasPrefix "-" $arg }}
{{- $flag := regexReplaceAll "^-+" $arg "" | splitn "=" 2 }}
{{- $next := index (append $args "-") (add1 $i) }}
{{- $value := contains "=" $arg | ternary $flag._1 (hasPrefix "-" $next | ternary "true" $next) }}
{{- if and (hasKey $settings $flag._0) (has $flag._0 (list "controllers" "namespaces" "relay-aggregated-groups" "resources" "serving-addresses")) }}
{{- $value = printf "%s,%s" (get $settings $flag._0) $value }}
{{- end }}
{{- $_ := set $settings $flag._0 $value }}
{{- end }}
{{- end }}
# The cloud has this as /etc/metarelay. CloudCore takes the relay's settings from it, and `metarelay-cloud check` does in either host.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-cloud
  namespace: {{ include "metarelay.hostNamespace" . }}
  labels: {{- include "metarelay.labels" (list . "cloud") | nindent 4 }}
data:
  cloud.yaml: | {{- omit $settings "config" | toYaml | nindent 4 }}
  {{- with .Values.relay.joinCA }}
  join-ca.crt: {{ quote . }}
  {{- end }}
