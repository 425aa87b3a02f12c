# promtool test rules etc/prometheus/alerts-test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: two daemons see the same stuck reservations, which then settle
    interval: 1m
    input_series:
      - series: 'reserver_reservations_stuck{job="reserver", instance="w1"}'
        values: 0 2 2 2 2 0
      - series: 'reserver_oldest_stuck_seconds{job="reserver", instance="w1"}'
        values: 0 30 90 150 210 0
      - series: 'reserver_reservations_stuck{job="reserver", instance="c1"}'
        values: 0 2 2 2 2 0
      - series: 'reserver_oldest_stuck_seconds{job="reserver", instance="c1"}'
        values: 0 30 90 150 210 0
    alert_rule_test:
      - {alertname: ReserverReservationStuck, eval_time: 2m, exp_alerts: []}
      - alertname: ReserverReservationStuck
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: reserver, severity: critical}
            exp_annotations:
              summary: "Stuck reservations: 2"
              description: "`reserver list --stuck` says what each waits for."
      - {alertname: ReserverReservationStuck, eval_time: 5m, exp_alerts: []}
  - name: reservations that are each stuck only for a moment
    interval: 1m
    input_series:
      - series: 'reserver_reservations_stuck{job="reserver", instance="w1"}'
        values: 1x10
      - series: 'reserver_oldest_stuck_seconds{job="reserver", instance="w1"}'
        values: 20x10
    alert_rule_test:
      - {alertname: ReserverReservationStuck, eval_time: 10m, exp_alerts: []}
  - name: silent hosts, not fenced ones
    interval: 1m
    input_series:
      - series: 'reserver_hosts{job="reserver", instance="w1", cell="a", status="silent"}'
        values: 0 3x5
      - series: 'reserver_hosts{job="reserver", instance="w1", cell="b", status="fenced"}'
        values: 1x6
    alert_rule_test:
      - {alertname: ReserverHostsSilent, eval_time: 2m, exp_alerts: []}
      - alertname: ReserverHostsSilent
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: reserver, cell: a, severity: warning}
            exp_annotations:
              summary: "Silent hosts in a: 3"
              description: "`reserver host list` names them. Fence only a host that is off."
  - name: the worker stops, and later cleanup
    interval: 1m
    input_series:
      - series: 'reserver_daemons{job="reserver", instance="w1", role="worker"}'
        values: 1 0x10
      - series: 'reserver_daemons{job="reserver", instance="w1", role="cleanup"}'
        values: 1 1 1 0x8
    alert_rule_test:
      - {alertname: ReserverNoWorker, eval_time: 1m, exp_alerts: []}
      - alertname: ReserverNoWorker
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: reserver, severity: critical}
            exp_annotations:
              summary: "No reserver-worker is running"
              description: "No request is served, and no host's report is heard."
      - {alertname: ReserverNoCleanup, eval_time: 7m, exp_alerts: []}
      - alertname: ReserverNoCleanup
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: reserver, severity: warning}
            exp_annotations:
              summary: "No reserver-cleanup is running"
              description: "Nothing is archived, so the ledger grows."
  - name: the ledger goes, and later the daemon
    interval: 1m
    input_series:
      - series: 'reserver_ledger_up{job="reserver", instance="w1"}'
        values: 1 0 0 0 stale
    alert_rule_test:
      - {alertname: ReserverLedgerDown, eval_time: 1m, exp_alerts: []}
      - alertname: ReserverLedgerDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: reserver, instance: w1, severity: critical}
            exp_annotations:
              summary: "w1 cannot read the ledger"
              description: "That daemon's log says why."
      - {alertname: ReserverUnwatched, eval_time: 3m, exp_alerts: []}
      - alertname: ReserverUnwatched
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No worker or cleanup daemon answers a scrape"
              description: "While that lasts, no other alert can fire."
  - name: notifications pile up
    interval: 1m
    input_series:
      - series: 'reserver_unsent_notifications{job="reserver", instance="w1"}'
        values: 0+100x10
    alert_rule_test:
      - {alertname: ReserverNotificationsBackingUp, eval_time: 6m, exp_alerts: []}
      - alertname: ReserverNotificationsBackingUp
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: reserver, severity: warning}
            exp_annotations:
              summary: "Unsent notifications: 700"
              description: "None is lost. Check the message bus."
  - name: one class is nearly full, one is not, and one has no capacity
    interval: 1m
    input_series:
      - series: 'reserver_resource_used{job="reserver", instance="w1", class="VCPU"}'
        values: 95x20
      - series: 'reserver_resource_capacity{job="reserver", instance="w1", class="VCPU"}'
        values: 100x20
      - series: 'reserver_resource_used{job="reserver", instance="w1", class="DISK_GB"}'
        values: 50x20
      - series: 'reserver_resource_capacity{job="reserver", instance="w1", class="DISK_GB"}'
        values: 100x20
      - series: 'reserver_resource_used{job="reserver", instance="w1", class="VGPU"}'
        values: 1x20
      - series: 'reserver_resource_capacity{job="reserver", instance="w1", class="VGPU"}'
        values: 0x20
    alert_rule_test:
      - {alertname: ReserverNearlyFull, eval_time: 14m, exp_alerts: []}
      - alertname: ReserverNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: reserver, class: VCPU, severity: warning}
            exp_annotations:
              summary: "VCPU is 95% used"
              description: "`reserver capacity` says how many more of a request fit."
