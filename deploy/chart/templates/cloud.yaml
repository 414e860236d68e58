{{- $labels := include "metarelay.labels" (list . "cloud") }}
{{- if not (include "metarelay.inCloudCore" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-cloud
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.cloud.replicas }}
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
        # On a machine that it shares with an edge, the cloud must not reach the apiserver through itself.
        metarelay.io/enabled: "false"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "10011"
    spec:
      serviceAccountName: {{ .Release.Name }}-cloud
      # The default --drain-time, and time to stop.
      terminationGracePeriodSeconds: 30
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.cloud.nodeSelector }}
      tolerations: {{ toJson .Values.cloud.tolerations }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: node-role.kubernetes.io/edge, operator: DoesNotExist}
                {{- if include "metarelay.on" .Values.relay.nodeLabels }}
                  - {key: node-restriction.kubernetes.io/metarelay-edge, operator: NotIn, values: ["true"]}
                {{- with include "metarelay.unlabelledEdges" . }}
                matchFields: {{- . | nindent 18 }}
                {{- end }}
                {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      containers:
        - name: cloud
          {{- include "metarelay.image" . | nindent 10 }}
          command: [metarelay-cloud]
          args: {{- include "metarelay.cloudArgs" . | nindent 12 }}
          ports:
            - {name: link, containerPort: 10010}
            - {name: admin, containerPort: 10011}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.cloud.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: settings, mountPath: /etc/metarelay, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: {{ .Release.Name }}-cloud}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-cloud
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
