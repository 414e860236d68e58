apiVersion: v1
kind: ServiceAccount
metadata: {name: staff}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: staff}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: staff}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: staff}
subjects:
  - {kind: ServiceAccount, name: staff}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
