# docs/monitoring.md says what to do about each.
groups:
  - name: quartet
    rules:
      - alert: QuartetErrors
        expr: >-
          sum by (namespace, quartet_deployment) (rate(quartet_gateway_requests_total{status=~"5.."}[5m]))
          / sum by (namespace, quartet_deployment) (rate(quartet_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 5% of requests fail."}
      - alert: QuartetOverloaded
        expr: >-
          sum by (namespace, quartet_deployment) (rate(quartet_gateway_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests are refused because queues are full."}
      - alert: QuartetRequestsHeld
        expr: >-
          sum by (namespace, quartet_deployment) (quartet_gateway_held_requests) > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Requests wait for a pod or a model that does not come."}
      - alert: QuartetModelNotReady
        expr: >-
          max by (namespace, quartet_deployment, quartet_role, model) (quartet_model_ready) == 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "No pod of a role can serve a model."}
      - alert: QuartetPodDown
        expr: >-
          up{quartet_role!=""} == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A pod does not answer."}
      - alert: QuartetRanksRestarting
        expr: >-
          sum by (namespace, quartet_deployment, pod) (increase(quartet_group_restarts_total[15m])) > 2
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A pod's ranks keep dying or hanging."}
      - alert: QuartetMemoryFull
        expr: >-
          quartet_memory_used_bytes / quartet_memory_budget_bytes > 0.95
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A pod has nothing left to evict."}
      - alert: QuartetModelsThrashing
        expr: >-
          sum by (namespace, quartet_deployment, model) (increase(quartet_model_evictions_total{reason="request"}[15m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Models keep evicting each other."}
      - alert: QuartetPrefillMissing
        expr: >-
          sum by (namespace, quartet_deployment) (rate(quartet_fallback_prefills_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Decode computes prompts, because no prefill pod is up."}
