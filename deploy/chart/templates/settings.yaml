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
{{- $switches := list "pprof" "review-each-pod" "serving-omit-loopback" }}
{{- $lists := list "controllers" "namespaces" "relay-aggregated-groups" "resources" "serving-addresses" }}
{{- $open := "" }}
{{- $stray := list }}
{{- range $arg := include "metarelay.cloudArgs" . | fromYamlArray }}
{{- $arg = $open | empty | ternary (regexReplaceAll "^-v([0-9]+)$" $arg "-v=$1") (printf "%s=%s" $open $arg) }}
{{- $flag := regexReplaceAll "^-+" $arg "" | splitn "=" 2 }}
{{- $open = "" }}
{{- if not (hasPrefix "-" $arg) }}
{{- $stray = append $stray $arg }}
{{- else if and (contains "=" $arg) (has $flag._0 $lists) (hasKey $settings $flag._0) }}
{{- $_ := set $settings $flag._0 (printf "%s,%s" (get $settings $flag._0) $flag._1) }}
{{- else if contains "=" $arg }}
{{- $_ := set $settings $flag._0 $flag._1 }}
{{- else if has $flag._0 $switches }}
{{- $_ := set $settings $flag._0 "true" }}
{{- else }}
{{- $open = $arg }}
{{- end }}
{{- end }}
{{- /* A cloud on its own has the flags themselves, and names such a mistake. */}}
{{- with and (include "metarelay.inCloudCore" .) (append $stray $open | compact) }}
{{- fail (printf "cloud.extraArgs: %q is no flag with its value" (first .)) }}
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
