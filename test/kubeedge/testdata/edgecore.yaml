apiVersion: edgecore.config.kubeedge.io/v1alpha2
kind: EdgeCore
modules:
  edgeHub:
    token: "{{.Token}}"
    httpServer: https://{{.Cloud}}:10002
    websocket: {enable: true, server: "{{.Cloud}}:10000"}
  eventBus: {enable: false}
  metaManager:
    metaServer: {enable: true}
  edged:
    podSandboxImage: "{{.Pause}}"
    tailoredKubeletConfig:
      cgroupDriver: cgroupfs
      # The rest is for hosts that were not set up as nodes.
      protectKernelDefaults: true
      failSwapOn: false
      oomScoreAdj: 0
      makeIPTablesUtilChains: false
      imageGCHighThresholdPercent: 100
      evictionHard: {memory.available: 10Mi}
