# Undoes the patch relay-on.yaml.
spec:
  template:
    metadata:
      annotations: {prometheus.io/scrape: null, prometheus.io/port: null}
    spec:
      containers:
        - name: cloudcore
          ports:
            - {$patch: delete, containerPort: 10010}
            - {$patch: delete, containerPort: 10011}
          volumeMounts:
            - {$patch: delete, mountPath: /etc/metarelay}
      volumes:
        - {$patch: delete, name: metarelay}
