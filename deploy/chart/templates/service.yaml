{{- $labels := include "metarelay.labels" (list . "cloud") }}
{{- $inCloudCore := include "metarelay.inCloudCore" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-cloud
  namespace: {{ include "metarelay.hostNamespace" . }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson .Values.cloud.service.annotations }}
spec:
  type: {{ .Values.cloud.service.type }}
  {{- if $inCloudCore }}
  selector: {kubeedge: cloudcore}
  {{- else }}
  selector: {{- $labels | nindent 4 }}
  {{- end }}
  ports:
    - name: link
      port: {{ .Values.cloud.service.port }}
      targetPort: {{ if $inCloudCore }}metarelay{{ else }}link{{ end }}
      {{- with .Values.cloud.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
