# The alerts for reserver-placement. They need no worker or cleanup daemon.
groups:
  - name: reserver-placement
    rules:
      - alert: ReserverPlacementDown
        expr: up{job="reserver-placement"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: "Nova can start no server unless another reserver-placement takes its calls."
      - alert: ReserverPlacementLedgerDown
        expr: reserver_placement_ledger_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read the ledger"
          description: "Its calls get status 503, and its log says why."
      - alert: ReserverPlacementFailing
        expr: >-
          sum by (job, instance) (rate(reserver_placement_calls_total{status=~"5.."}[5m]))
          / sum by (job, instance) (rate(reserver_placement_calls_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its calls"
          description: "Its log says why. Status 503 means the ledger, Keystone or overload."
      - alert: ReserverPlacementSlow
        expr: >-
          1 - sum by (job, instance) (rate(reserver_placement_call_duration_seconds_bucket{le="2.5"}[5m]))
          / sum by (job, instance) (rate(reserver_placement_call_duration_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over 2.5 s for {{ $value | humanizePercentage }} of its calls"
          description: "Check the database and Keystone, then raise [placement_api] workers."
