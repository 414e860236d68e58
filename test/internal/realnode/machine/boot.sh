# The first process of a node. Its arguments are the kubelet's. When it ends, the kernel kills all the others.
set -e
containerd --config /run/node/files/containerd.toml >>/var/log/containerd.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do
	kill -0 $!
	sleep 0.1
done
ctr --namespace k8s.io images import /run/node/files/busybox.tar
/run/node/kubelet --config /run/node/files/kubelet.yaml --kubeconfig /run/node/files/kubeconfig "$@" >>/var/log/kubelet.log 2>&1 &
wait $!
