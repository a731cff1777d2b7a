# For `promtool test rules`. In each case the application `bad` must raise the alert, and `good` must not.
rule_files: [../../configs/helm/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: scrapes fail for long, not briefly
    interval: 1m
    input_series:
      - {series: 'up{application="bad", job="ray-epd"}', values: 1 0x20}
      - {series: 'up{application="good", job="ray-epd"}', values: 1 0x4 1x15}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdUnreachable", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdUnreachable", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: the head pod has gone, and has not been replaced
    interval: 1m
    input_series:
      - {series: 'up{application="bad", job="ray-epd"}', values: 1 1 stale}
      - {series: 'up{application="good", job="ray-epd", pod="old"}', values: 1 1 stale}
      - {series: 'up{application="good", job="ray-epd", pod="new"}', values: _x3 1x20}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdUnreachable", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: the fleet has failed
    interval: 1m
    input_series:
      - {series: 'epd:state{application="bad", state="failed"}', values: 1x5}
      - {series: 'epd:state{application="good", state="ready"}', values: 1x5}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdFailed", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdFailed", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: a worker stays missing
    interval: 1m
    input_series:
      - {series: 'epd:state{application="bad", state="degraded"}', values: 1x20}
      - {series: 'epd:state{application="good", state="degraded"}', values: 1x5 stale}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdDegraded", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdDegraded", alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: requests fail, and refusals neither count nor hide that
    interval: 1m
    input_series:
      - {series: 'epd:request_outcomes_total{application="bad", outcome="failed"}', values: 0+2x15}
      - {series: 'epd:request_outcomes_total{application="bad", outcome="answered"}', values: 0+98x15}
      - {series: 'epd:request_outcomes_total{application="bad", outcome="refused"}', values: 0+900x15}
      - {series: 'epd:request_outcomes_total{application="good", outcome="failed"}', values: 0+1x15}
      - {series: 'epd:request_outcomes_total{application="good", outcome="answered"}', values: 0+200x15}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdRequestsFailing", alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdRequestsFailing", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: many requests are refused, and not because of a quota
    interval: 1m
    input_series:
      - {series: 'epd:request_outcomes_total{application="bad", outcome="refused"}', values: 0+50x25}
      - {series: 'epd:request_outcomes_total{application="bad", outcome="answered"}', values: 0+50x25}
      - {series: 'epd:request_outcomes_total{application="good", outcome="refused"}', values: 0+50x25}
      - {series: 'epd:request_outcomes_total{application="good", outcome="answered"}', values: 0+50x25}
      - {series: 'epd:tenant_requests_total{application="good", tenant="a", outcome="throttled"}', values: 0+45x25}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdRefusingRequests", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: a busy service misses its targets
    interval: 1m
    input_series:
      - {series: 'epd:request_targets_total{application="bad", result="missed"}', values: 0+20x25}
      - {series: 'epd:request_targets_total{application="bad", result="within"}', values: 0+80x25}
      - {series: 'epd:request_targets_total{application="good", result="missed"}', values: 0+5x25}
      - {series: 'epd:request_targets_total{application="good", result="within"}', values: 0+95x25}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdMissingTargets", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdMissingTargets", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: an idle service misses its targets
    interval: 1m
    input_series:
      - {series: 'epd:request_targets_total{application="good", result="missed"}', values: 0+1x25}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdMissingTargets", alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: three deaths, of which the first begins the series
    interval: 1m
    input_series:
      - {series: 'epd:state{application="bad", state="ready"}', values: 1x90}
      - {series: 'epd:events_total{application="bad", kind="death", failure="true"}', values: _x40 1 2 3x48}
      - {series: 'epd:state{application="good", state="ready"}', values: 1x90}
      - {series: 'epd:events_total{application="good", kind="death", failure="true"}', values: 7x39 8x50}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdWorkersDying", alertstate="firing"})
        eval_time: 41m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdWorkersDying", alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{application="bad"}', value: 1}]
      - expr: count by (application) (ALERTS{alertname="EpdWorkersDying", alertstate="firing"})
        eval_time: 80m
        exp_samples: []

  - name: the first failed rollout, but not one from before Prometheus began
    interval: 1m
    input_series:
      - {series: 'epd:state{application="bad", state="ready"}', values: 1x90}
      - {series: 'epd:events_total{application="bad", kind="update", failure="true"}', values: _x40 1x50}
      - {series: 'epd:events_total{application="bad", kind="update", failure="false"}', values: 0+1x90}
      - {series: 'epd:state{application="good", state="ready"}', values: 1x90}
      - {series: 'epd:events_total{application="good", kind="update", failure="true"}', values: 1x90}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdRolloutFailed", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdRolloutFailed", alertstate="firing"})
        eval_time: 41m
        exp_samples: [{labels: '{application="bad"}', value: 1}]
      - expr: count by (application) (ALERTS{alertname="EpdRolloutFailed", alertstate="firing"})
        eval_time: 80m
        exp_samples: []

  - name: a later failed rollout
    interval: 1m
    input_series:
      - {series: 'epd:state{application="bad", state="ready"}', values: 1x60}
      - {series: 'epd:events_total{application="bad", kind="update", failure="true"}', values: 1x39 2x20}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdRolloutFailed", alertstate="firing"})
        eval_time: 35m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdRolloutFailed", alertstate="firing"})
        eval_time: 41m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: a rollout does not end
    interval: 1m
    input_series:
      - {series: 'epd:state{application="bad", state="updating"}', values: 1x70}
      - {series: 'epd:state{application="good", state="updating"}', values: 1x30 stale}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdRolloutSlow", alertstate="firing"})
        eval_time: 25m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdRolloutSlow", alertstate="firing"})
        eval_time: 65m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: transfers keep failing
    interval: 1m
    input_series:
      - {series: 'epd:recomputes_total{application="bad"}', values: 0+10x25}
      - {series: 'epd:requests_total{application="bad", route="split"}', values: 0+100x25}
      - {series: 'epd:recomputes_total{application="good"}', values: 0+1x25}
      - {series: 'epd:requests_total{application="good", route="split"}', values: 0+100x25}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdRecomputing", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdRecomputing", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: a role has no KV blocks left, not just one worker
    interval: 1m
    input_series:
      - {series: 'vllm:kv_cache_usage_perc{application="bad", role="decode", worker="a"}', values: 0.99x20}
      - {series: 'vllm:kv_cache_usage_perc{application="good", role="decode", worker="a"}', values: 0.99x20}
      - {series: 'vllm:kv_cache_usage_perc{application="good", role="decode", worker="b"}', values: 0.5x20}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdKvCacheFull", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdKvCacheFull", alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: a disk stays down
    interval: 1m
    input_series:
      - {series: 'epd:disk_up{application="bad", node="a"}', values: 0x15}
      - {series: 'epd:disk_up{application="bad", node="b"}', values: 1x15}
      - {series: 'epd:disk_up{application="good", node="a"}', values: 0 0 1x13}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdDiskCacheDown", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdDiskCacheDown", alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{application="bad"}', value: 1}]

  - name: a tenant stays over its quota
    interval: 1m
    input_series:
      - {series: 'epd:tenant_requests_total{application="bad", tenant="a", outcome="throttled"}', values: 0+30x25}
      - {series: 'epd:tenant_requests_total{application="bad", tenant="b", outcome="answered"}', values: 0+9000x25}
      - {series: 'epd:tenant_requests_total{application="good", tenant="a", outcome="throttled"}', values: 0+1x25}
      - {series: 'epd:tenant_requests_total{application="good", tenant="a", outcome="answered"}', values: 0+99x25}
    promql_expr_test:
      - expr: count by (application) (ALERTS{alertname="EpdTenantThrottled", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (application) (ALERTS{alertname="EpdTenantThrottled", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{application="bad"}', value: 1}]
