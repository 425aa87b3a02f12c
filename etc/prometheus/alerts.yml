# Every worker and cleanup daemon gives the same ledger-wide figures: hence max, never sum.
# Give each installation a job of its own.
groups:
  - name: reserver
    rules:
      - alert: ReserverReservationStuck
        expr: >-
          max by (job) (reserver_reservations_stuck) > 0
          and max by (job) (reserver_oldest_stuck_seconds) > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Stuck reservations: {{ $value }}"
          description: "`reserver list --stuck` says what each waits for."
      - alert: ReserverHostsSilent
        expr: max by (job, cell) (reserver_hosts{status="silent"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Silent hosts{{ with $labels.cell }} in {{ . }}{{ end }}: {{ $value }}"
          description: "`reserver host list` names them. Fence only a host that is off."
      - alert: ReserverNoWorker
        expr: max by (job) (reserver_daemons{role="worker"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No reserver-worker is running"
          description: "No request is served, and no host's report is heard."
      - alert: ReserverNoCleanup
        expr: max by (job) (reserver_daemons{role="cleanup"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No reserver-cleanup is running"
          description: "Nothing is archived, so the ledger grows."
      - alert: ReserverLedgerDown
        expr: reserver_ledger_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read the ledger"
          description: "That daemon's log says why."
      - alert: ReserverUnwatched
        expr: absent(reserver_ledger_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker or cleanup daemon answers a scrape"
          description: "While that lasts, no other alert can fire."
      - alert: ReserverNotificationsBackingUp
        expr: max by (job) (reserver_unsent_notifications) > 100
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Unsent notifications: {{ $value }}"
          description: "None is lost. Check the message bus."
      - alert: ReserverNearlyFull
        expr: >-
          max by (job, cell, class) (reserver_resource_used)
          / (max by (job, cell, class) (reserver_resource_capacity) > 0) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.class }}{{ with $labels.cell }} in {{ . }}{{ end }} is {{ $value | humanizePercentage }} used"
          description: "`reserver capacity` says how many more of a request fit."
      - alert: ReserverBookingDegraded
        expr: max by (job) (reserver_bookings{state="degraded"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Degraded bookings: {{ $value }}"
          description: "`reserver booking list --state degraded` says which room each has lost."
      - alert: ReserverMaintenanceStuck
        expr: max by (job) (reserver_maintenance_windows{state="stuck"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Stuck maintenance windows: {{ $value }}"
          description: "`reserver maintenance list` names the instances that are still on their hosts."
      - alert: ReserverQueueSlow
        expr: max by (job) (reserver_queue_head_wait_seconds) > 4 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The first request in the queue has waited {{ $value | humanizeDuration }}"
          description: "`reserver top` names it, and `reserver show` says what it lacks."
      # Each daemon counts only its own evictions, so these are added up.
      - alert: ReserverManyEvictions
        expr: sum by (job) (increase(reserver_evictions_total{cause="preempted"}[15m])) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Instances pre-empted in 15 minutes: {{ $value | printf "%.0f" }}'
          description: "The history of each names the request or booking that took its place."
