# The names are kubeadm's. Its own Corefile needs a newer CoreDNS than conda-forge has.
apiVersion: v1
kind: ServiceAccount
metadata: {name: coredns, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "system:coredns"}
rules:
  - {apiGroups: [""], resources: [endpoints, services, pods, namespaces], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "system:coredns"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:coredns"}
subjects:
  - {kind: ServiceAccount, name: coredns, namespace: kube-system}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: coredns, namespace: kube-system}
data:
  Corefile: |
    .:53 {
        errors
        health
        ready
        kubernetes cluster.local in-addr.arpa ip6.arpa {
            pods insecure
        }
    }
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system, labels: {k8s-app: kube-dns}}
spec:
  clusterIP: 10.96.0.10
  selector: {k8s-app: kube-dns}
  ports:
    - {name: dns, port: 53, protocol: UDP}
    - {name: dns-tcp, port: 53, protocol: TCP}
{{- range .Nodes}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: "coredns-{{.}}", namespace: kube-system}
spec:
  selector:
    matchLabels: {k8s-app: kube-dns, node: "{{.}}"}
  template:
    metadata:
      labels: {k8s-app: kube-dns, node: "{{.}}"}
    spec:
      nodeSelector: {kubernetes.io/hostname: "{{.}}"}
      serviceAccountName: coredns
      priorityClassName: system-cluster-critical
      dnsPolicy: Default
      containers:
        - name: coredns
          image: "{{$.Image}}"
          command: [coredns, -conf, /etc/coredns/Corefile]
          volumeMounts:
            - {name: config, mountPath: /etc/coredns, readOnly: true}
          readinessProbe:
            httpGet: {path: /ready, port: 8181}
      volumes:
        - name: config
          configMap: {name: coredns}
{{- end}}
