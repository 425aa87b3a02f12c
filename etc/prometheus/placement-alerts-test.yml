# promtool test rules etc/prometheus/placement-alerts-test.yml
rule_files: [placement-alerts.yml]
evaluation_interval: 1m
tests:
  - name: one daemon stops, and another loses the ledger
    interval: 1m
    input_series:
      - {series: 'up{job="reserver-placement", instance="p1"}', values: 1 0 0 1}
      - {series: 'up{job="other", instance="x"}', values: 0 0 0 0}
      - {series: 'reserver_placement_ledger_up{instance="p2"}', values: 1 0 0 1}
    alert_rule_test:
      - {alertname: ReserverPlacementDown, eval_time: 1m, exp_alerts: []}
      - alertname: ReserverPlacementDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: reserver-placement, instance: p1, severity: critical}
            exp_annotations:
              summary: "p1 does not answer"
              description: "Nova can start no server unless another reserver-placement takes its calls."
      - alertname: ReserverPlacementLedgerDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: p2, severity: critical}
            exp_annotations:
              summary: "p2 cannot read the ledger"
              description: "Its calls get status 503, and its log says why."
      - {alertname: ReserverPlacementLedgerDown, eval_time: 3m, exp_alerts: []}
  - name: p1 fails and is slow, while p2 only refuses claims that do not fit
    interval: 1m
    input_series:
      - {series: 'reserver_placement_calls_total{instance="p1", status="204"}', values: 0+90x15}
      - {series: 'reserver_placement_calls_total{instance="p1", status="503"}', values: 0+10x15}
      - {series: 'reserver_placement_calls_total{instance="p2", status="409"}', values: 0+100x15}
      - {series: 'reserver_placement_call_duration_seconds_bucket{instance="p1", le="2.5"}', values: 0+75x15}
      - {series: 'reserver_placement_call_duration_seconds_count{instance="p1"}', values: 0+100x15}
      - {series: 'reserver_placement_call_duration_seconds_bucket{instance="p2", le="2.5"}', values: 0+99x15}
      - {series: 'reserver_placement_call_duration_seconds_count{instance="p2"}', values: 0+100x15}
    alert_rule_test:
      - {alertname: ReserverPlacementFailing, eval_time: 4m, exp_alerts: []}
      - alertname: ReserverPlacementFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: p1, severity: critical}
            exp_annotations:
              summary: "p1 fails 10% of its calls"
              description: "Its log says why. Status 503 means the ledger, Keystone or overload."
      - alertname: ReserverPlacementSlow
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: p1, severity: warning}
            exp_annotations:
              summary: "p1 takes over 2.5 s for 25% of its calls"
              description: "Check the database and Keystone, then raise [placement_api] workers."
