apiVersion: v1
kind: ConfigMap
metadata: {name: "{{.}}"}
data: {value: "settings of {{.}}"}
---
apiVersion: v1
kind: Secret
metadata: {name: "{{.}}"}
stringData: {value: "key of {{.}}"}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: "{{.}}"}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadWriteOnce]
  local: {path: /srv/stock}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: ["{{.}}"]}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: "{{.}}"}
spec:
  volumeName: "{{.}}"
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Mi}}
