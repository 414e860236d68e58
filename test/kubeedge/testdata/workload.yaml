apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: reader}
rules:
  - apiGroups: ["", discovery.k8s.io]
    resources: [configmaps, endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: reader}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: reader}
subjects: [{kind: ServiceAccount, name: default}]
---
apiVersion: v1
kind: Service
metadata:
  name: reader
  annotations: {apps.kubeedge.io/service-topology: range-nodegroup}
spec:
  selector: {app: reader}
  ports: [{port: 80}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: reader}
spec:
  selector:
    matchLabels: {app: reader}
  template:
    metadata:
      labels: {app: reader}
    spec:
      nodeSelector: {node-role.kubernetes.io/edge: ""}
      containers: [{name: main, image: "{{.}}"}]
