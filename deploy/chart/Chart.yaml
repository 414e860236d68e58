apiVersion: v2
name: metarelay
description: A Kubernetes list/watch relay for edge nodes
type: application
version: 0.1.0
appVersion: dev
kubeVersion: ">=1.32.0-0"
