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
    # The names in each container's list of variables, by the list's path in the pod.
    - name: names
      expression: >
        ["containers", "initContainers"].transformMapEntry(_, list, object.spec[?list].orValue([]).transformMapEntry(i, c,
          {"/spec/" + list + "/" + string(i) + "/env": c.?env.orValue([]).map(e, e.?name.orValue(""))}))
    # The paths at which to remove the pod's own settings of the two, in turn. Each removal moves the later ones up.
    # Joining and splitting makes one list of the containers' lists, as Kubernetes 1.34 takes no flatten().
    - name: replaced
      expression: >
        variables.names.transformList(path, names, names
          .transformList(i, name, name in ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"], i)
          .transformList(removed, i, path + "/" + string(i - removed)).join(" ")
        ).join(" ").split(" ").filter(path, path != "")
  # An apply configuration cannot be merged into a pod that repeats a variable or a port, and not every apiserver lets
  # a patch copy parts of the pod. The two come first, because $(KUBERNETES_SERVICE_HOST) sees only the variables before it.
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >
          variables.replaced.map(path, JSONPatch{op: "remove", path: path}) +
          variables.names.transformList(path, names, size(names) == 0, JSONPatch{op: "add", path: path, value: []}) +
          variables.names.map(path, JSONPatch{op: "add", path: path + "/0", value: {"name": "KUBERNETES_SERVICE_HOST", "value": "169.254.20.51"}}) +
          variables.names.map(path, JSONPatch{op: "add", path: path + "/1", value: {"name": "KUBERNETES_SERVICE_PORT", "value": "10551"}})
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: metarelay
spec:
  policyName: metarelay
