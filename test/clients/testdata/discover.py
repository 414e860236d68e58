"""Starts the dynamic client without a cache, and prints the version and every resource that it finds."""

import sys

import urllib3
from kubernetes import client, config, dynamic

urllib3.disable_warnings()
kubeconfig, cache = sys.argv[1:]
api = config.new_client_from_config(kubeconfig)

print(client.VersionApi(api).get_code().git_version)
print(*(group.name for group in client.ApisApi(api).get_api_versions().groups))
print(client.AppsV1Api(api).get_api_resources().group_version)
found = dynamic.DynamicClient(api, cache_file=cache).resources.search()
print(*sorted(f"{resource.group_version} {resource.kind}" for resource in found), sep="\n")
