# Prometheus rules. The groups also fit the spec of a PrometheusRule.
groups:
  - name: metarelay-cloud
    rules:
      - alert: MetarelayNoCloud
        expr: absent(metarelay_cloud_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica of metarelay-cloud is being scraped. Nodes serve what they have."
      - alert: MetarelayLeaderMissing
        expr: sum(metarelay_cloud_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No replica leads, so expired tokens and dead replicas are not cleaned up."
      - alert: MetarelayNodesLost
        expr: sum(metarelay_cloud_nodes) < 0.75 * sum(metarelay_cloud_nodes offset 1h)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A quarter fewer nodes are linked than an hour ago. See `metarelay-cloud node list`."
      - alert: MetarelayNodesRefused
        expr: sum(rate(metarelay_cloud_refusals_total{reason="node-denied"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A node keeps being refused. The cloud's log has its name and the reason."
      - alert: MetarelayNameInUse
        expr: sum(rate(metarelay_cloud_refusals_total{reason="name-in-use"}[5m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Another machine uses a node's name, and is turned away. `metarelay-cloud node list` shows which."
      - alert: MetarelayResourceNotFollowed
        expr: sum by (resource, cause) (metarelay_cloud_unsynced_informers) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The cloud cannot follow {{ $labels.resource }} ({{ $labels.cause }}), so nodes cannot hold it for an outage. Its log has the apiserver's error."
      - alert: MetarelayReviewsLate
        expr: metarelay_cloud_oldest_review_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has rights that the apiserver has not confirmed for a minute. An authorizer is failing, or --kube-api-qps is too low."
      - alert: MetarelayCloudForbidden
        expr: sum(rate(metarelay_cloud_refusals_total{reason="cloud-forbidden"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Nodes ask for what the cloud's rights, --namespaces or --resources do not cover."
      - alert: MetarelayNodesFallBehind
        expr: sum(increase(metarelay_cloud_drops_total{reason="backlog"}[30m])) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Links are too slow for the changes that their nodes watch."
      - alert: MetarelayEventsLate
        expr: histogram_quantile(0.99, sum by (le, instance) (rate(metarelay_cloud_event_lag_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over a second to pass events on. Give it more CPU, or add replicas."
      - alert: MetarelayCloudCertificateExpires
        expr: metarelay_cloud_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.certificate }} certificate at {{ $labels.instance }} expires within two weeks."
  - name: metarelay-edge
    rules:
      - alert: MetarelayLinkDown
        expr: metarelay_edge_link_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is offline. Run `metarelay-edge status` there."
      - alert: MetarelayViewStale
        expr: metarelay_edge_lag_seconds > 600 and on (instance) metarelay_edge_link_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is linked, but a view in use does not catch up. `metarelay-edge status` says why."
      - alert: MetarelayStoreFailing
        expr: increase(metarelay_edge_store_failures_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its database. Its disk may be full."
      - alert: MetarelayStoreRepaired
        expr: increase(metarelay_edge_store_corruptions_total[1h]) > 0 or increase(metarelay_edge_divergences_total[1h]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found damaged data and fetched it again. Its disk may be failing."
      - alert: MetarelayEdgeCertificateExpires
        expr: (metarelay_edge_certificate_expiry_timestamp_seconds > 0) - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires within two weeks."
