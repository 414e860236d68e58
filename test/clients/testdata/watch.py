"""Lists a namespace's ConfigMaps, watches them from there once, and prints a line for each thing that happens."""

import sys

import urllib3
from kubernetes import client, config, watch

urllib3.disable_warnings()
kubeconfig, namespace = sys.argv[1:]
list_maps = client.CoreV1Api(config.new_client_from_config(kubeconfig)).list_namespaced_config_map

listed = list_maps(namespace)
print("LIST", *(item.metadata.name for item in listed.items), flush=True)
# With a timeout, the client does not open another watch when this one ends.
for event in watch.Watch().stream(list_maps, namespace, resource_version=listed.metadata.resource_version, timeout_seconds=600):
    print(event["type"], event["object"].metadata.name, event["object"].data["value"], flush=True)
print("END", flush=True)
