# Undoes the patch relay-on.yaml.
spec:
  template:
    spec:
      containers:
        - name: cloudcore
          ports:
            - {$patch: delete, containerPort: 10010}
            - {$patch: delete, containerPort: 10011}
          volumeMounts:
            - {$patch: delete, mountPath: /etc/metarelay}
          startupProbe: null
          livenessProbe: null
      volumes:
        - {$patch: delete, name: metarelay}
