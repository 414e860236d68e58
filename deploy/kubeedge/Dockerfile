# KubeEdge's own image with another cloudcore in it. It has the iptables that CloudCore may call, and the entry point that its chart relies on.
# The context is a directory of `make cloudcore-image`.
ARG BASE=docker.io/kubeedge/cloudcore:v1.23.0
FROM ${BASE}
COPY cloudcore metarelay-cloud /usr/local/bin/
