// Lists a namespace's ConfigMaps, watches them from there once, and prints a line for each thing that happens.
import { CoreV1Api, KubeConfig, Watch } from '@kubernetes/client-node';

// The client ends each watch itself after 30 s, whatever the server. On a slow machine that would look like the node's doing.
AbortSignal.timeout = () => new AbortController().signal;

const [kubeconfig, namespace] = process.argv.slice(2);
const config = new KubeConfig();
config.loadFromFile(kubeconfig);

const list = await config.makeApiClient(CoreV1Api).listNamespacedConfigMap({ namespace });
console.log('LIST', ...list.items.map((item) => item.metadata.name));
await new Watch(config).watch(
  `/api/v1/namespaces/${namespace}/configmaps`,
  { resourceVersion: list.metadata.resourceVersion },
  (type, object) => console.log(type, object.metadata.name, object.data?.value),
  (error) => console.log('END', error),
);
