# For a Prometheus without its operator. It gives the labels that the chart's ServiceMonitor gives,
# which the dashboard and the alerts rely on.
scrape_configs:
  - job_name: vcuda
    honor_labels: true # namespace, pod and container name the tenant, not gpu-manager
    kubernetes_sd_configs:
      - role: endpoints
        selectors:
          - {role: endpoints, label: app.kubernetes.io/part-of=vcuda}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_endpoint_port_name], regex: metrics, action: keep}
      - {source_labels: [__meta_kubernetes_service_name], target_label: job}
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: node}
