# Example rules for Prometheus. Every replica reports the same queue, so those figures take `max`.
groups:
  - name: demur
    rules:
      - alert: DemurDown
        expr: absent(demur_model_info)
        for: 2m
        labels: { severity: critical }
        annotations: { summary: No replica can be scraped. }
      - alert: DemurDatabaseDown
        expr: min(demur_database_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: Images are being refused. }
      - alert: DemurModelHeld
        expr: max by (model) (demur_model_held) == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} is held, so every image goes to a person; /models says why."
      - alert: DemurTagsHeld
        expr: max by (model, tags) (demur_tags_held) == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} is held for {{ $labels.tags }}, so those images go to a person."
      - alert: DemurPromiseBroken
        expr: max by (model, policy) (demur_promises_broken) > 0
        labels: { severity: critical }
        annotations:
          summary: "A promise of {{ $labels.model }} under {{ $labels.policy }} is broken; /monitor says which."
      - alert: DemurDrift
        expr: max by (model, policy) (demur_drift_alarm) == 1
        labels: { severity: warning }
        annotations:
          summary: "The images sent to {{ $labels.model }} are unlike those it was calibrated on."
      - alert: DemurBundleRefused
        expr: max by (model) (demur_bundle_refused) == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The bundle of {{ $labels.model }} cannot be loaded; /v1/models says why."
      - alert: DemurRefusingRequests
        expr: >-
          sum(rate(demur_requests_total{status=~"5.."}[5m]))
          / sum(rate(demur_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations: { summary: Over 1% of requests are refused or fail. }
      - alert: DemurSlow
        expr: >-
          histogram_quantile(0.95,
          sum by (le) (rate(demur_request_seconds_bucket{route="/v1/predict"}[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: One prediction in twenty takes over a second. }
      - alert: DemurCasesWaiting
        expr: max(demur_review_oldest_seconds) > 86400
        labels: { severity: warning }
        annotations: { summary: A case has waited over a day for a person. }
      - alert: DemurWebhookFailing
        expr: max(min_over_time(demur_webhook_waiting[15m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations: { summary: Verdicts are not reaching the webhook. }
