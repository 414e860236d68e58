apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509:
    clientCAFile: /run/node/files/ca.crt
cgroupDriver: cgroupfs
# It checks the machine-wide sysctls, and sets none.
protectKernelDefaults: true
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
# The rest is for hosts that were not set up as nodes.
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard:
  memory.available: 10Mi
