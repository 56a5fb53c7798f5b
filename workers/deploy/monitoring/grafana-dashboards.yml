apiVersion: 1
providers:
  - name: dfastllm
    type: file
    options:
      path: /etc/grafana/dashboards
