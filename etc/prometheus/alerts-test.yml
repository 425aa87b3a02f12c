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
  - name: two daemons see a degraded booking, which then finds room
    interval: 1m
    input_series:
      - series: 'reserver_bookings{job="reserver", instance="w1", state="degraded"}'
        values: 0 1 1 1 0
      - series: 'reserver_bookings{job="reserver", instance="c1", state="degraded"}'
        values: 0 1 1 1 0
      - series: 'reserver_bookings{job="reserver", instance="w1", state="refused"}'
        values: 9x4
    alert_rule_test:
      - {alertname: ReserverBookingDegraded, eval_time: 2m, exp_alerts: []}
      - alertname: ReserverBookingDegraded
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: reserver, severity: critical}
            exp_annotations:
              summary: "Degraded bookings: 1"
              description: "`reserver booking list --state degraded` says which room each has lost."
      - {alertname: ReserverBookingDegraded, eval_time: 4m, exp_alerts: []}
  - name: a stuck maintenance window, beside others that are emptying
    interval: 1m
    input_series:
      - series: 'reserver_maintenance_windows{job="reserver", instance="w1", state="stuck"}'
        values: 0 1x6
      - series: 'reserver_maintenance_windows{job="reserver", instance="w1", state="emptying"}'
        values: 3x7
    alert_rule_test:
      - {alertname: ReserverMaintenanceStuck, eval_time: 5m, exp_alerts: []}
      - alertname: ReserverMaintenanceStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: reserver, severity: warning}
            exp_annotations:
              summary: "Stuck maintenance windows: 1"
              description: "`reserver maintenance list` names the instances that are still on their hosts."
  - name: the head of the queue waits for hours, and then starts
    interval: 1m
    input_series:
      - series: 'reserver_queue_head_wait_seconds{job="reserver", instance="w1"}'
        values: 14100+60x11 0
    alert_rule_test:
      - {alertname: ReserverQueueSlow, eval_time: 10m, exp_alerts: []}
      - alertname: ReserverQueueSlow
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: reserver, severity: warning}
            exp_annotations:
              summary: "The first request in the queue has waited 4h 6m 0s"
              description: "`reserver top` names it, and `reserver show` says what it lacks."
      - {alertname: ReserverQueueSlow, eval_time: 12m, exp_alerts: []}
  - name: two workers pre-empt many between them, and lifetimes that end do not count
    interval: 1m
    input_series:
      - series: 'reserver_evictions_total{job="reserver", instance="w1", cause="preempted"}'
        values: 0+4x40
      - series: 'reserver_evictions_total{job="reserver", instance="w2", cause="preempted"}'
        values: 0+4x40
      - series: 'reserver_evictions_total{job="reserver", instance="w1", cause="lifetime"}'
        values: 0+500x40
    alert_rule_test:
      - {alertname: ReserverManyEvictions, eval_time: 20m, exp_alerts: []}
      - alertname: ReserverManyEvictions
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: reserver, severity: warning}
            exp_annotations:
              summary: "Instances pre-empted in 15 minutes: 120"
              description: "The history of each names the request or booking that took its place."
