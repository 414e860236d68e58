# What EdgeMesh's agent reads on 127.0.0.1:10550, where the edge acts as its node. See docs/kubeedge.md.
# The group has every node of the cluster. To spare the others, name users such as system:node:shop-1 in its place.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: metarelay-edgemesh
rules:
  - apiGroups: [""]
    resources: [endpoints, namespaces, pods, services]
    verbs: [get, list, watch]
  - apiGroups: [networking.istio.io]
    resources: ["*"]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: metarelay-edgemesh
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: metarelay-edgemesh
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
