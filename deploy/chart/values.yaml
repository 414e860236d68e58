# `make image` builds the image. Push it where the cluster can pull it.
image:
  repository: metarelay
  tag: "" # a string; empty means the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# These set both the cloud's flags and its rights.
relay:
  # The only namespaces to relay. They must exist. Empty means all.
  namespaces: []
  # The only resources to relay, such as pods, deployments.apps or "*.example.com".
  # Empty means all, Secrets included.
  resources: []
  # Aggregated API groups that show every caller the same objects. Others are forwarded, and not there offline.
  aggregatedGroups: []
  # CAs, as PEM, whose node certificates serve in place of a join token: KubeEdge's, or the cluster's own for kubelets.
  joinCA: ""
  # For an authorizer that tells one service account's pods apart.
  reviewEachPod: false
  # Lets the cloud request and approve the nodes' serving certificates.
  servingCertificates: true
  # EKS needs beta.eks.amazonaws.com/app-serving.
  servingSigner: kubernetes.io/kubelet-serving
  # For a cluster in which anything reaches the apiserver on localhost.
  servingOmitLoopback: false
  # The nodes whose plain endpoint may write. The cloud impersonates them for that.
  # ["*"] covers every node, and lets the cloud impersonate any user.
  impersonateNodes: []
  # Lets the cloud get each node's client certificate, for a kubelet behind the edge. It can then act as any node.
  # With namespaces above it gets no such right, as no kubelet could work.
  kubelets: true
  # Lets the cloud change the tolerations of pods, for Nodes annotated metarelay.io/autonomy.
  autonomy: true
  # Lets the cloud label the Node of every edge that has joined, and keeps its replicas off those.
  nodeLabels: true
  # Lets the cloud replace the edge's outdated pods, so that offline nodes hold up no upgrade.
  # Without it the DaemonSet has a rolling update, in which they count as unavailable.
  edgeUpgrades: true

# Runs the relay in KubeEdge's CloudCore, in place of a Deployment of its own. See docs/kubeedge.md.
# Of the values under cloud, only service and extraArgs then count.
kubeedge:
  enabled: false

cloud:
  replicas: 2
  # Nodes must be able to reach this. A load balancer has to pass TCP through, not end TLS.
  service:
    type: LoadBalancer
    port: 10010
    nodePort: null
    annotations: {}
  extraArgs: []
  resources:
    requests:
      cpu: 100m
      memory: 256Mi
  nodeSelector: {}
  tolerations: []

edge:
  enabled: false
  # The addresses at which the nodes reach the Service above.
  cloud: []
  # A Secret with a join token under each node's name. It can go once they have joined.
  tokenSecret: metarelay-join-tokens
  # Files on each node to join with instead, if relay.joinCA has their CA. The key's may be left out if it is the same file.
  joinCertFile: ""
  joinKeyFile: ""
  # What `metarelay-cloud ca pin` prints. It goes with those files.
  cloudCAPin: ""
  # A Secret of type kubernetes.io/tls to serve in place of a certificate from the signer.
  tlsSecret: ""
  dataDir: /var/lib/metarelay
  linkLocalAddress: 169.254.20.51
  # 0.0.0.0:10552 lets a Prometheus elsewhere scrape the node.
  adminListen: 127.0.0.1:10552
  # How many nodes are upgraded at a time, as a number or a percentage. A bad release stops at so many.
  maxUnavailable: 1
  extraArgs: []
  resources:
    requests:
      cpu: 10m
      memory: 64Mi
  nodeSelector:
    node-role.kubernetes.io/edge: ""
  tolerations:
    - operator: Exists
