global:
  scrape_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: dfastllm
    dns_sd_configs:  # Compose gives a scaled service one address for each container
      - names: [worker, worker-gpu]
        type: A
        port: 9400
  - job_name: dfastllm-gateway
    dns_sd_configs:
      - names: [gateway]
        type: A
        port: 8000
