# Points each pod labelled metarelay.io/enabled=true at its node's metaserver, by
# setting the two variables that in-cluster configuration reads. The nodes must run
# with --link-local-address=169.254.20.51. See docs/install.md.
#
# This API is v1 from Kubernetes 1.36. On 1.34 and 1.35, change both apiVersions to v1beta1, and start the apiserver with
# --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: metarelay
spec:
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  matchConstraints:
    objectSelector:
      matchLabels:
        metarelay.io/enabled: "true"
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  variables:
    - name: node
      expression: >
        [{"name": "KUBERNETES_SERVICE_HOST", "value": "169.254.20.51"}, {"name": "KUBERNETES_SERVICE_PORT", "value": "10551"}]
  # An apply configuration cannot be merged into a pod that repeats a variable or a port, so each list of variables is
  # replaced whole. The two come first, because $(KUBERNETES_SERVICE_HOST) sees only the variables before it.
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >
          object.spec.containers.transformList(i, c, JSONPatch{
            op: "add", path: "/spec/containers/" + string(i) + "/env",
            value: variables.node + c.?env.orValue([]).filter(e, !variables.node.exists(n, n.name == e.name))}) +
          object.spec.?initContainers.orValue([]).transformList(i, c, JSONPatch{
            op: "add", path: "/spec/initContainers/" + string(i) + "/env",
            value: variables.node + c.?env.orValue([]).filter(e, !variables.node.exists(n, n.name == e.name))})
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: metarelay
spec:
  policyName: metarelay
