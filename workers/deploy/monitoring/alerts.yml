# Every worker reports the whole queue's backlog, so those gauges take max, not sum.
groups:
  - name: dfastllm
    rules:
      - alert: DfastllmNoWorkers
        expr: absent(dfastllm_token_budget_used_ratio)
        for: 10m
        annotations:
          summary: No worker is reporting. Drop this rule if the fleet scales to zero.
      - alert: DfastllmStalled
        expr: max(dfastllm_backlog_requests) > 0 and sum(rate(dfastllm_step_duration_seconds_count[5m])) == 0
        for: 5m
        annotations:
          summary: Requests wait and no step runs. `dfastllm status` says why.
      - alert: DfastllmLiveTrafficWaits
        expr: max(dfastllm_oldest_wait_seconds{priority=~"[0-5]"}) > 30
        for: 5m
        annotations:
          summary: Requests at priorities 0 to 5 wait over 30 seconds. Add workers.
      - alert: DfastllmFailures
        expr: sum(rate(dfastllm_requests_total{outcome="failed"}[10m])) / sum(rate(dfastllm_requests_total[10m])) > 0.05
        for: 10m
        annotations:
          summary: Over 5% of requests fail.
      - alert: DfastllmDeadLetters
        expr: max(dfastllm_dead_letters) > 0
        annotations:
          summary: Requests were given up. `dfastllm dead` lists them.
