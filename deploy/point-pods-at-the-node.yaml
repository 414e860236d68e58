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
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >
          Object{spec: Object.spec{
            containers: object.spec.containers.map(c, Object.spec.containers{name: c.name, env: [
              Object.spec.containers.env{name: "KUBERNETES_SERVICE_HOST", value: "169.254.20.51"},
              Object.spec.containers.env{name: "KUBERNETES_SERVICE_PORT", value: "10551"}]}),
            initContainers: object.spec.?initContainers.orValue([]).map(c, Object.spec.initContainers{name: c.name, env: [
              Object.spec.initContainers.env{name: "KUBERNETES_SERVICE_HOST", value: "169.254.20.51"},
              Object.spec.initContainers.env{name: "KUBERNETES_SERVICE_PORT", value: "10551"}]})}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: metarelay
spec:
  policyName: metarelay
