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
