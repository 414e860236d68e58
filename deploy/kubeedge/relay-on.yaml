# A patch for the Deployment of KubeEdge's chart, which has no values for any of this. See docs/kubeedge.md.
# It has no probes, since a relay that fails ends the process. With them, a stock image or missing settings would take CloudHub down too.
spec:
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "10011"}
    spec:
      containers:
        - name: cloudcore
          ports:
            - {name: metarelay, containerPort: 10010}
            - {name: metarelay-admin, containerPort: 10011}
          volumeMounts:
            - {name: metarelay, mountPath: /etc/metarelay, readOnly: true}
      volumes:
        - name: metarelay
          configMap: {name: metarelay-cloud, optional: true}
