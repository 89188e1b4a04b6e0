# Alerting rules for `onnxsmith serve`. They expect its scrape job to be named onnxsmith.
groups:
  - name: onnxsmith
    rules:
      - alert: OnnxsmithDown
        expr: up{job="onnxsmith"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: OnnxsmithVersionNotReady
        expr: onnxsmith_ready == 0 and onnxsmith_traffic_share > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} version {{ $labels.version }} should serve, and is not ready."

      - alert: OnnxsmithErrors
        expr: rate(onnxsmith_errors_total[5m]) / rate(onnxsmith_requests_total[5m]) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} version {{ $labels.version }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: OnnxsmithSlow
        # One second. Put your own objective here.
        expr: histogram_quantile(0.95, rate(onnxsmith_request_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} version {{ $labels.version }} takes {{ $value | humanizeDuration }} at the 95th percentile."

      - alert: OnnxsmithOverloaded
        expr: rate(nv_inference_request_failure{reason="REJECTED"}[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} version {{ $labels.version }} turns requests away."

      - alert: OnnxsmithFallback
        expr: rate(onnxsmith_fallbacks_total[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.fallback }} answers for {{ $labels.model }}."

      - alert: OnnxsmithCrashes
        expr: increase(onnxsmith_worker_crashes_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.model }} version {{ $labels.version }} has crashed or hung."

      - alert: OnnxsmithDrift
        expr: onnxsmith_drift{part="low"} > ignoring (part) onnxsmith_drift{part="limit"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} version {{ $labels.version }} is over its accuracy budget on live traffic."

      - alert: OnnxsmithMemory
        expr: nv_cpu_memory_used_bytes / nv_cpu_memory_total_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its memory in use."

      - alert: OnnxsmithNeedsAttention
        expr: onnxsmith_alert{alert=~"load|rollback|registry|unfit|variant"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has raised its alert {{ $labels.alert }}. Its status page says why."
