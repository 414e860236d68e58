# A patch for the Deployment of KubeEdge's chart, which has no values for any of this. See docs/kubeedge.md.
spec:
  template:
    spec:
      containers:
        - name: cloudcore
          ports:
            - {name: metarelay, containerPort: 10010}
            - {name: metarelay-admin, containerPort: 10011}
          volumeMounts:
            - {name: metarelay, mountPath: /etc/metarelay, readOnly: true}
          # There is no readiness probe: a relay that lacks a right would take CloudHub out of its Service too.
          # CloudCore waits up to ten seconds, and reads the cluster, before it starts its modules.
          startupProbe:
            httpGet: {path: /healthz, port: metarelay-admin}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metarelay-admin}
            timeoutSeconds: 5
      volumes:
        - name: metarelay
          configMap: {name: metarelay-cloud}
