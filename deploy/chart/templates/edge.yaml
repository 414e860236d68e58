{{- if .Values.edge.enabled }}
{{- $labels := include "metarelay.labels" (list . "edge") }}
{{- $port := splitList ":" .Values.edge.adminListen | last | int }}
{{- $byCloud := include "metarelay.on" .Values.relay.edgeUpgrades }}
{{- $maxUnavailable := .Values.edge.maxUnavailable | default 1 }}
{{- $joinDirs := list }}
{{- range compact (list .Values.edge.joinCertFile .Values.edge.joinKeyFile) }}
{{- $joinDirs = append $joinDirs (dir .) | uniq }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-edge
  labels: {{- $labels | nindent 4 }}
  {{- if $byCloud }}
  annotations:
    metarelay.io/max-unavailable: {{ $maxUnavailable | quote }}
  {{- end }}
spec:
  # A release that crashes soon after its start must not count as available.
  minReadySeconds: 10
  updateStrategy:
    {{- if $byCloud }}
    # The cloud's controller edge-upgrades deletes the outdated pods.
    type: OnDelete
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ $maxUnavailable }}}
    {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      # It must work before the pod network does, whose agents may be its callers.
      hostNetwork: true
      dnsPolicy: Default
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.edge.nodeSelector }}
      tolerations: {{ toJson .Values.edge.tolerations }}
      containers:
        - name: edge
          {{- include "metarelay.image" . | nindent 10 }}
          command: [metarelay-edge]
          args:
            - {{ join "," .Values.edge.cloud | required "edge.cloud is required: where the nodes reach the cloud's Service" | printf "--cloud=%s" | quote }}
            - --node-name=$(NODE_NAME)
            - --token-file=/etc/metarelay/tokens/$(NODE_NAME)
            {{- with .Values.edge.joinCertFile }}
            - {{ printf "--join-cert-file=%s" . | quote }}
            - {{ printf "--join-key-file=%s" ($.Values.edge.joinKeyFile | default .) | quote }}
            - --cloud-ca-pin={{ $.Values.edge.cloudCAPin | required "edge.joinCertFile needs edge.cloudCAPin, from `metarelay-cloud ca pin`" }}
            {{- end }}
            - --admin-listen={{ .Values.edge.adminListen }}
            - --link-local-address={{ .Values.edge.linkLocalAddress }}
            {{- if .Values.edge.tlsSecret }}
            - --tls-cert-file=/etc/metarelay/tls/tls.crt
            - --tls-private-key-file=/etc/metarelay/tls/tls.key
            {{- end }}
            {{- range .Values.edge.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          # A restart does not mend a full disk, and would end the watches.
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ $port }}, path: "/healthz?exclude=store"}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ $port }}, path: /readyz}
            timeoutSeconds: 5
          resources: {{ toJson .Values.edge.resources }}
          securityContext:
            # The kubelet makes the data directory for root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if .Values.edge.linkLocalAddress }}
              add: [NET_ADMIN]
              {{- end }}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: data, mountPath: /var/lib/metarelay}
            - {name: tokens, mountPath: /etc/metarelay/tokens, readOnly: true}
            {{- if .Values.edge.tlsSecret }}
            - {name: tls, mountPath: /etc/metarelay/tls, readOnly: true}
            {{- end }}
            {{- range $i, $dir := $joinDirs }}
            - {name: join-{{ $i }}, mountPath: {{ quote $dir }}, readOnly: true}
            {{- end }}
      volumes:
        {{- range $i, $dir := $joinDirs }}
        - name: join-{{ $i }}
          hostPath: {path: {{ quote $dir }}, type: Directory}
        {{- end }}
        - name: data
          hostPath: {path: {{ .Values.edge.dataDir | quote }}, type: DirectoryOrCreate}
        - name: tokens
          secret: {secretName: {{ .Values.edge.tokenSecret | quote }}, optional: true, defaultMode: 0400}
        {{- with .Values.edge.tlsSecret }}
        - name: tls
          secret: {secretName: {{ . | quote }}, defaultMode: 0400}
        {{- end }}
{{- end }}
