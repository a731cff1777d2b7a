# Prometheus' rules for ray-epd. Scrape each application's /metrics once, with the labels `job: ray-epd` and
# `application`. The chart's PodMonitor also sets `namespace` and `release`, which the rules can do without.
groups:
  - name: ray-epd
    rules:
      - alert: EpdUnreachable
        # The first part remembers a target whose pod has gone.
        expr: |
          group by (namespace, release, application) (last_over_time(up{job="ray-epd"}[1h]))
          unless max by (namespace, release, application) (up{job="ray-epd"}) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus gets no metrics from {{ $labels.application }}."
          action: >-
            Check that the head and proxy pods run, and read `serve status` in the head pod. If the application
            answers, check that Prometheus sends EPD_READ_KEY.

      - alert: EpdFailed
        expr: max by (namespace, release, application) (epd:state{state="failed"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.application }} is in the state `failed`."
          action: Read the error in `epd status`, correct the config or the cluster, and deploy again.

      - alert: EpdDegraded
        expr: max by (namespace, release, application) (epd:state{state="degraded"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} has been degraded for 15 minutes."
          action: >-
            `epd status` names the worker that is missing and why. Look for a pending pod or a lost device, or lower
            the number of workers with `epd scale`.

      - alert: EpdRequestsFailing
        expr: |
          sum by (namespace, release, application) (rate(epd:request_outcomes_total{outcome="failed"}[5m]))
          / sum by (namespace, release, application) (rate(epd:request_outcomes_total{outcome=~"answered|resumed|failed"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.application }} fail."
          action: >-
            Search the status page for failed requests, and read `epd logs` of the workers that they name. If it began
            with a rollout, roll back.

      - alert: EpdRefusingRequests
        # A tenant that is over its quota has an alert of its own.
        expr: |
          (
            sum by (namespace, release, application) (rate(epd:request_outcomes_total{outcome="refused"}[10m]))
            - (
              sum by (namespace, release, application) (rate(epd:tenant_requests_total{outcome="throttled"}[10m]))
              or 0 * sum by (namespace, release, application) (rate(epd:request_outcomes_total[10m]))
            )
          ) / sum by (namespace, release, application) (rate(epd:request_outcomes_total[10m])) > 0.2
          and sum by (namespace, release, application) (increase(epd:request_outcomes_total[10m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} refuses {{ $value | humanizePercentage }} of its requests."
          action: >-
            Search the status page for refused requests. If they name `limits`, add workers or raise that limit.
            Otherwise a client is sending bad requests.

      - alert: EpdMissingTargets
        # The second part keeps a few slow requests to an idle service from raising it.
        expr: |
          sum by (namespace, release, application) (rate(epd:request_targets_total{result="missed"}[10m]))
          / sum by (namespace, release, application) (rate(epd:request_targets_total[10m])) > 0.1
          and sum by (namespace, release, application) (increase(epd:request_targets_total[10m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.application }} miss their TTFT or ITL target."
          action: "`epd status` names the bottleneck, and the `epd scale` command that relieves it."

      - alert: EpdWorkersDying
        # A series begins with its first event, which `increase` does not see. So a new series counts in full.
        expr: |
          sum by (namespace, release, application) (
            (epd:events_total{kind="death", failure="true"} unless epd:events_total offset 30m)
              and on (instance, application) epd:state offset 30m
            or increase(epd:events_total{kind="death", failure="true"}[30m])
          ) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} has lost three or more workers, proxies or pools in 30 minutes."
          action: >-
            Find them among the events of `epd status`, and read `epd logs` of each. If the kernel killed them, give
            the pods more memory.

      - alert: EpdRolloutFailed
        expr: |
          sum by (namespace, release, application) (
            (epd:events_total{kind="update", failure="true"} unless epd:events_total offset 30m)
              and on (instance, application) epd:state offset 30m
            or increase(epd:events_total{kind="update", failure="true"}[30m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "A rollout of {{ $labels.application }} has failed."
          action: >-
            The earlier config still serves, and `epd status` says why the new one failed. Correct or revert the
            change in your values, or KubeRay will send it again.

      - alert: EpdRolloutSlow
        expr: max by (namespace, release, application) (epd:state{state=~"starting|updating"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} has been starting or updating for an hour."
          action: >-
            `epd status` shows the step that each worker is in. Look for a pending pod or a slow download of weights.
            `epd rollback` ends a rollout.

      - alert: EpdRecomputing
        expr: |
          sum by (namespace, release, application) (rate(epd:recomputes_total[10m]))
          / sum by (namespace, release, application) (rate(epd:requests_total[10m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} loses KV or embeddings, and computes them again."
          action: >-
            The answers are right, but late. Run `epd verify` to find the transfer that fails, and `epd doctor` on its
            nodes to check RDMA.

      - alert: EpdKvCacheFull
        expr: avg by (namespace, release, application, role) (vllm:kv_cache_usage_perc{role!="encoder"}) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV caches of the {{ $labels.role }} workers of {{ $labels.application }} are full."
          action: Requests wait for KV blocks, or are preempted. Add a worker of that role with `epd scale`.

      - alert: EpdDiskCacheDown
        expr: min by (namespace, release, application, node) (epd:disk_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} cannot use its disk cache on {{ $labels.node }}."
          action: >-
            No request fails, but fewer hit the cache. Read the disk's error in `epd status`, and check that the disk
            is mounted and that Ray's user may write to it.

      - alert: EpdTenantThrottled
        expr: |
          sum by (namespace, release, application, tenant) (rate(epd:tenant_requests_total{outcome="throttled"}[10m]))
          / sum by (namespace, release, application, tenant) (rate(epd:tenant_requests_total[10m])) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests of {{ $labels.tenant }} to {{ $labels.application }} are over its quota."
          action: Ask the tenant to slow down and to honour Retry-After, or raise its `tokens_per_minute`.
